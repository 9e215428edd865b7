// Reads the form and builds its request. Updates from the gateway never change what the user typed or chose.

const EXAMPLE = {
  prompt: "What is the weather in Oslo?",
  script:
    "<think>\nThe user wants the weather, and I have a tool for that.\n</think>\n\nLet me look it up.\n" +
    '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Oslo"}}\n</tool_call>',
  tools: JSON.stringify([
    {
      type: "function",
      function: { name: "get_weather", parameters: { type: "object", properties: { city: { type: "string" } } } },
    },
  ]).replace(/([,:])/g, "$1 "),
  stop: "",
};
// This remembers each model's form fields, so that they stay visible while its engine restarts.
const modelFields = new Map();

function offerModels({ chat_models, members }) {
  const select = $("model"), served = Object.keys(chat_models).sort(), chosen = select.value || served[0];
  for (const name of served) {
    const isScripted = members.some((member) => member.backend === "script" && member.names.includes(name));
    modelFields.set(name, { isScripted, seesImages: chat_models[name] });
  }
  const options = served.map((name) => new Option(name, name));
  if (chosen && !served.includes(chosen)) options.unshift(new Option(`${chosen} (not served now)`, chosen));
  const labels = (some) => JSON.stringify([...some].map((option) => option.textContent));
  if (labels(options) !== labels(select.options)) {
    select.replaceChildren(...options);
    select.value = chosen;
  }
  showModelFields();
}

function showModelFields() {
  const { isScripted, seesImages } = modelFields.get($("model").value) ?? {};
  // A value out of range would keep the form from being sent, even in a hidden field.
  $("script-field").hidden = $("step-field").hidden = $("step").disabled = !isScripted;
  $("images-field").hidden = !seesImages;
}

function imagePart(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve({ type: "image_url", image_url: { url: reader.result } });
    reader.onerror = () => reject(new Error(`${file.name} cannot be read.`));
    reader.readAsDataURL(file);
  });
}

async function chatRequest() {
  // Straight after a key is typed, its models are not known yet.
  if (!$("model").value) offerModels(await readJson("console/cluster"));
  if (!$("model").value) throw new Error("No model is served now.");
  const text = $("prompt").value, files = $("images-field").hidden ? [] : [...$("images").files];
  const content = files.length ? [...(await Promise.all(files.map(imagePart))), { type: "text", text }] : text;
  const body = { model: $("model").value, messages: [{ role: "user", content }], stream: true };
  if ($("max-tokens").value) body.max_tokens = $("max-tokens").valueAsNumber;
  if ($("temperature").value) body.temperature = $("temperature").valueAsNumber;
  const stops = $("stop").value.split("\n").filter(Boolean);
  const unescape = (text) => text.replace(/\\([n\\])/g, (_, char) => (char === "n" ? "\n" : char));
  if (stops.length) body.stop = stops.map(unescape);
  if (!$("script-field").hidden) {
    body.engine_options = { text: $("script").value || null, step_ms: Number($("step").value) };
  }
  try {
    if ($("tools").value.trim()) body.tools = [JSON.parse($("tools").value)].flat();
  } catch (error) {
    $("tools").focus();
    throw new Error(`The tools are not JSON: ${error.message}`);
  }
  return JSON.stringify(body);
}
