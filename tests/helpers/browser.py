"""Headless Chromium, whose microphone plays a clip."""

import os

from selenium import webdriver

from speechrt_convert.sources import SHIPPED
from tests.support import program

CLIP = SHIPPED["mini"] / "voices/tom.wav"
FLAGS = "headless disable-gpu disable-dev-shm-usage disable-background-networking disable-component-update no-first-run"
FLAGS += " use-fake-ui-for-media-stream use-fake-device-for-media-stream mute-audio window-size=900,1000"


def chromium():
    options = webdriver.ChromeOptions()
    options.binary_location = program("chromium")
    for flag in [*FLAGS.split(), f"use-file-for-fake-audio-capture={CLIP}", *["no-sandbox"] * (os.geteuid() == 0)]:
        options.add_argument(f"--{flag}")
    return webdriver.Chrome(options, webdriver.ChromeService(program("chromedriver")))
