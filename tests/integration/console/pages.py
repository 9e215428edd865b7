"""Drives the page as a user does. `CONSOLE_SCREENSHOTS=FOLDER` saves pictures of it."""

import os
from pathlib import Path

from selenium.webdriver import Keys

from tests.harness import wait_for


class Page:
    def __init__(self, browser):
        self.browser = browser

    def open(self, url, key=None):
        self.browser.get("about:blank")
        self.browser.get(url)
        if key:
            self.use_key(key)
        self.wait("#health", "Ready")
        return self

    def use_key(self, key):
        self.fill(key=key)
        self.find("#key").send_keys(Keys.ENTER)

    def find(self, selector):
        return self.browser.find_element("css selector", selector)

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map((node) => node.textContent)"
        return self.browser.execute_script(script, selector)

    def wait(self, selector, text):
        wait_for(lambda: text in "".join(self.texts(selector)), f"{text!r} in {selector}")

    def look_again(self):
        """As on coming back to its tab, which makes the page ask at once."""
        self.browser.execute_script("document.dispatchEvent(new Event('visibilitychange'))")

    def value(self, selector):
        return self.find(selector).get_property("value")

    def timing(self, name):
        """In milliseconds."""
        number, unit = dict(zip(self.texts("#timings dt"), self.texts("#timings dd"), strict=True))[
            name
        ].split()
        return float(number) * {"ms": 1, "s": 1000}[unit]

    def send_endless(self):
        """Returns its id once it is shown running."""
        earlier = self.value("#stream-id")
        self.send(script="", step="50", max_tokens="100000")
        wait_for(lambda: self.value("#stream-id") not in ("", earlier), "the new stream")
        self.wait("#state", "running")
        return self.value("#stream-id")

    def fill(self, **values):
        for name, value in values.items():
            field = self.find("#" + name.replace("_", "-"))
            self.browser.execute_script("arguments[0].value = arguments[1]", field, value)

    def send(self, **values):
        self.fill(**{"prompt": "Hi", "step": "0", **values})
        self.find("#send").click()

    def inspect(self, stream_id):
        self.fill(stream_id=stream_id)
        self.find("#stream-id").send_keys(Keys.ENTER)

    def emulate(self, width, height, scheme):
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self.browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})

    def picture(self, name):
        if folder := os.environ.get("CONSOLE_SCREENSHOTS"):
            self.browser.save_screenshot(Path(folder) / f"{name}.png")
