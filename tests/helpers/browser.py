"""Headless Chromium, whose microphone plays a clip, and the steps that a user takes on the web page."""

import os
from contextlib import suppress

from selenium import webdriver

from speechrt_convert.sources import SHIPPED
from tests.support import eventually, program

CLIP = SHIPPED["mini"] / "voices/tom.wav"
FLAGS = "headless disable-gpu disable-dev-shm-usage disable-background-networking disable-component-update no-first-run"
FLAGS += " use-fake-ui-for-media-stream use-fake-device-for-media-stream mute-audio window-size=900,1000"


def chromium():
    options = webdriver.ChromeOptions()
    options.binary_location = program("chromium")
    for flag in [*FLAGS.split(), f"use-file-for-fake-audio-capture={CLIP}", *["no-sandbox"] * (os.geteuid() == 0)]:
        options.add_argument(f"--{flag}")
    return webdriver.Chrome(options, webdriver.ChromeService(program("chromedriver")))


class Page:
    """The web page in a browser. `page[id]` is one of its elements."""

    def __init__(self, browser):
        self.browser, self.run = browser, browser.execute_script

    def __getitem__(self, name):
        return self.browser.find_element("id", name)

    def open(self, url):
        """Loads the page, and waits until it has listed the voices or said why it cannot."""
        self.browser.get(url)
        eventually(lambda: self["voice"].text or self["status"].text)
        return self

    def value(self, name):
        return self[name].get_property("value")

    def paste(self, name, text):
        self.run("arguments[0].select()", self[name])
        self.browser.execute_cdp_cmd("Input.insertText", {"text": text})

    def wait_for(self, name, text):
        """Waits until an element shows `text`, and returns all that it shows."""
        with suppress(AssertionError):
            eventually(lambda: text in self[name].text, 30)
        shown = self[name].text
        assert text in shown, f"{name} shows {shown!r}"
        return shown

    def speak(self, text):
        self.paste("text", text)
        self["speak"].click()

    def save(self, name, file=CLIP):
        self.paste("name", name)
        self["file"].send_keys(str(file))
        self["save"].click()

    def record(self):
        """Records until the timer shows a second, and leaves the recording running."""
        self["record"].click()
        eventually(lambda: self["timer"].text >= "0:01")

    def download(self, folder):
        self.browser.execute_cdp_cmd("Browser.setDownloadBehavior", {"behavior": "allow", "downloadPath": str(folder)})
        self["download"].click()
        eventually(lambda: list(folder.glob("*.wav")))
        (file,) = folder.glob("*.wav")
        return file
