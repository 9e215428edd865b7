// Tracks who is looking and which page is shown, and has what the pages share.

// This is null until the gateway has accepted the key. Each change of caller makes a new object.
let caller = null;
let page = "playground";
// Each page adds a `refresh` and a `clear` here, and a `pollMs` if it polls more slowly than the rest.
const PAGES = {};

/** Returns the operator's route for all teams, or a team's route for itself. */
const scoped = (route) => `${caller.is_operator ? "admin" : "team"}/${route}`;

/** Clears every page when the caller changes, so that nothing of one key is shown to another. */
function setCaller(cluster) {
  const next = cluster && { is_operator: cluster.is_operator, key_name: cluster.key_name };
  if (JSON.stringify(next) === JSON.stringify(caller)) return;
  caller = next;
  for (const { clear } of Object.values(PAGES)) clear();
  for (const node of document.querySelectorAll("[data-note], [data-problem]")) setText(node, "");
  // The tabs stay as they are until the next key is known.
  if (!caller) return showPage(page);
  const role = caller.is_operator ? "operator" : "team";
  for (const node of document.querySelectorAll("[data-for]")) node.hidden = node.dataset.for !== role;
  const isOffered = !document.querySelector(`nav [value=${page}]`).hidden;
  showPage(isOffered ? page : role === "team" ? "playground" : location.hash ? "requests" : "usage");
}

function showPage(name) {
  page = name;
  for (const tab of document.querySelectorAll("nav button")) tab.ariaCurrent = tab.value === name ? "page" : null;
  for (const card of document.querySelectorAll("[data-pages]")) card.hidden = !card.dataset.pages.split(" ").includes(name);
  document.querySelector("main").dataset.page = name;
  PAGES[name]?.refresh();
}

/** Returns a function that loads and draws a card. `draw` may return a note, and an error takes the note's place. */
function refresher(cardId, load, draw) {
  let asks = 0;
  return async () => {
    const ask = ++asks, asker = caller, note = $(cardId).querySelector("[data-note]");
    if ($(cardId).hidden) return;
    if (!caller) return setText(note, "Enter a key to see this.");
    const { data, error } = await load().then((data) => ({ data }), (error) => ({ error }));
    // Drop a stale reply, since a later request may have used another key or filter.
    if (ask !== asks || asker !== caller) return;
    $(cardId).classList.toggle("stale", Boolean(error));
    setText(note, error ? error.message : (draw(data) ?? ""));
  };
}

/** Runs what a control does, shows any error in the control's card, and then refreshes the page. */
async function act(control, action) {
  if (control.ariaBusy) return;
  const problem = control.closest(".card").querySelector("[data-problem]"), asker = caller;
  setText(problem, "");
  control.ariaBusy = "true";
  try {
    await action();
  } catch (error) {
    if (asker === caller) setText(problem, error.message);
  }
  control.ariaBusy = null;
  PAGES[page]?.refresh();
}

/** If there is a question, the action runs only once the user has agreed to it. */
function actionButton(name, action, question) {
  const node = button(name, () => (!question || confirm(question)) && act(node, action));
  return node;
}

/** Replaces only the cells that differ, so that the others keep the focus and the selection. */
function drawRows(body, items, cellsOf) {
  const earlier = new Map([...body.rows].map((row) => [row.dataset.id, row]));
  setChildren(body, items.map((item) => {
    const row = earlier.get(item.id) ?? element("tr");
    row.dataset.id = item.id;
    cellsOf(item).forEach((content, place) => {
      const cell = element("td", "", ...[content].flat().filter(Boolean));
      if (!row.cells[place]) row.append(cell);
      else if (!cell.isEqualNode(row.cells[place])) row.cells[place].replaceWith(cell);
    });
    return row;
  }));
  body.closest(".scroll").hidden = !items.length;
}

const detail = (text) => text && element("small", "", text);
const teamName = (name) => name ?? "(no team)";
const whole = (number) => number.toLocaleString("en-US");
const moment = (ms) => new Date(ms).toLocaleString([], { dateStyle: "medium", timeStyle: "medium", hourCycle: "h23" });

/** An amount under a dollar keeps three digits, since a request often costs less than a cent. */
function dollars(amount) {
  const text = amount.toLocaleString("en-US", { maximumSignificantDigits: 3 });
  return `$${amount < 1 && text.length > 4 ? text : amount.toLocaleString("en-US", { minimumFractionDigits: 2, maximumFractionDigits: 2 })}`;
}

function progressBar(value, max, label) {
  return Object.assign(element("progress"), { max: max || 1, value, ariaLabel: label });
}

function badge(state, text = state) {
  const node = element("span", "badge", text);
  node.dataset.state = state;
  return node;
}
