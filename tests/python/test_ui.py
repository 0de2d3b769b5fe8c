"""`seedbank ui` in Debian's Chromium. SEEDBANK_SCREENSHOTS names a folder for pictures of it."""

import contextlib
import os
import re
import runpy
import shutil
import subprocess
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from harness import BINARY, PATIENCE, ROOT, need
from ranks import agreed, killed
from regression_job import rows, train
from selenium import webdriver
from selenium.common.exceptions import StaleElementReferenceException
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.wait import WebDriverWait

import seedbank

FLAGS = [
    "--headless",
    "--window-size=1180,940",
    # Chromium has no sandbox for root.
    "--no-sandbox",
    "--disable-background-networking",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


class Browser(webdriver.Chrome):
    def until(self, condition):
        """The page may be replaced at any moment, so this looks again if it was."""
        waiting = WebDriverWait(self, PATIENCE, 0.05, [StaleElementReferenceException])
        return waiting.until(lambda _: condition())

    def text(self, selector):
        return self.until(lambda: self.find_element("css selector", selector).text)

    def wait_for(self, text, selector="main"):
        self.until(lambda: text in self.text(selector))

    def follow(self, text):
        self.until(lambda: [self.find_element("partial link text", text).click()])

    def picture(self, name):
        if folder := os.environ.get("SEEDBANK_SCREENSHOTS"):
            self.execute_script("scrollTo(0, 0)")
            self.save_screenshot(Path(folder, f"{name}.png"))

    def prefer(self, scheme):
        feature = {"name": "prefers-color-scheme", "value": scheme}
        self.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": [feature]})


@pytest.fixture
def browser():
    need("chromium", "chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    options.arguments.extend(FLAGS)
    with Browser(options, webdriver.ChromeService(shutil.which("chromedriver"))) as browser:
        yield browser


@contextlib.contextmanager
def ui(*arguments, cwd=None):
    command = [BINARY, "ui", "--listen", "127.0.0.1:0", *arguments]
    with subprocess.Popen(command, cwd=cwd, env={}, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield re.search(r"http://\S+", process.stderr.readline())[0]
        finally:
            process.terminate()
    assert process.returncode == 0


@pytest.fixture
def spike(server, tmp_path, monkeypatch):
    monkeypatch.setenv("SEEDBANK_ENDPOINT", server.endpoint)
    monkeypatch.setenv("SEEDBANK_RUN", "regression")
    agreed(1, lambda: runpy.run_path(ROOT / "examples/spike.py")["main"](str(tmp_path / "out")))


def test_from_the_list_of_runs_to_the_wrong_label(spike, server, browser):
    with ui("--endpoint", server.endpoint) as url:
        browser.get(url)
        browser.follow("regression")
        browser.follow("See the loss")
        browser.wait_for("Steps that stand out")
        job = browser.current_url

        def click_the_highest_point():
            circles = browser.find_elements("css selector", "figure circle")
            return [min(circles, key=lambda it: it.rect["y"]).click()]

        browser.until(click_the_highest_point)
        assert "217" in browser.text("#step tr.marked").split()
        browser.picture("spike")

        # The same by keyboard, where the first link in the plot is the worst step.
        browser.get(job)

        def tab_to_the_plot():
            ActionChains(browser).send_keys(Keys.TAB).perform()
            return "Step" in (browser.switch_to.active_element.get_attribute("aria-label") or "")

        browser.until(tab_to_the_plot)
        ActionChains(browser).send_keys(Keys.ENTER).perform()
        assert "217" in browser.text("#step tr.marked").split()

        def brightness(scheme):
            browser.prefer(scheme)
            colour = browser.execute_script(
                "return getComputedStyle(document.body).backgroundColor"
            )
            return int(re.search(r"\d+", colour)[0])

        assert brightness("light") > 200 and brightness("dark") < 50
        browser.picture("spike-dark")
        assert [it for it in browser.get_log("browser") if it["level"] == "SEVERE"] == []


def test_a_page_keeps_itself_current_and_keeps_the_keyboard_where_it_was(server, browser):
    name = "<img src=x onerror=alert(1)>"
    with ui("--endpoint", server.endpoint) as url:
        browser.get(url)
        browser.wait_for("no runs yet")
        browser.picture("empty")
        with seedbank.join(name, 7, endpoint=server.endpoint) as run:
            generator = run.set_random_seed_generator("dropout", 7)
            generator.manual_seed(8)
            run.create_snapshot("first")
            browser.wait_for(name)
            browser.picture("runs")
            browser.follow(name)
            with generator.lease() as lease:
                lease.reserve(123_456)
                browser.wait_for("123456")
                browser.wait_for("Offsets per second")
                browser.picture("run")
            assert (browser.text("h1"), browser.find_elements("tag name", "img")) == (name, [])

            browser.get(url)
            browser.execute_script("document.querySelector('td a').focus()")
            with seedbank.join("second", endpoint=server.endpoint):
                browser.wait_for("second")
            assert browser.switch_to.active_element.text == name
        server.kill()
        browser.wait_for("The server is away")
        browser.picture("away")
        server.start()
        browser.wait_for(name)
    browser.wait_for("out of date", "header")


@pytest.fixture
def jobs(tmp_path):
    killed(1, lambda: train(tmp_path / "jobs/a", dies_at=5))
    agreed(1, lambda: train(tmp_path / "jobs/a", True))
    data = rows()
    data[seedbank.Streams(42).order(48, "train", 0)[2 * 12 + 5]]["labels"] += 9
    agreed(1, lambda: train(tmp_path / "jobs/b", data=data))


def test_folders_show_a_resumes_verdict_and_where_two_jobs_part(jobs, tmp_path, browser):
    with ui("jobs", cwd=tmp_path) as url:
        browser.get(url)
        browser.follow("jobs/a")
        browser.wait_for("The resume at step 3 is verified")
        marks = [
            browser.find_elements("css selector", f"line.{it}") for it in ("checkpoint", "resume")
        ]
        assert [len(it) for it in marks] == [4, 1]
        browser.picture("resumed")

        browser.until(lambda: [browser.find_element("xpath", "//button[.='Compare']").click()])
        browser.wait_for("The first difference")
        sample = seedbank.Streams(42).order(48, "train", 0)[2 * 12 + 5]
        expected = f"Result different Step 2 Cause data Slot 2 Sample {sample} "
        assert " ".join(browser.text("dl").split()).startswith(expected)
        browser.picture("compare")
        browser.follow("Open jobs/b")
        assert str(sample) in browser.text("#step tr.marked").split()


def test_another_user_gets_no_page(server):
    need(root=True)
    with ui("--endpoint", server.endpoint) as url:
        request = r"GET / HTTP/1.0\r\nHost: localhost\r\n\r\n"
        script = (
            f"exec 3<>/dev/tcp/127.0.0.1/{urlsplit(url).port}; printf '{request}' >&3; head -1 <&3"
        )
        said = [
            subprocess.check_output(
                ["bash", "-c", script], user=it, cwd="/", env={"PATH": os.defpath}
            )
            for it in (0, 4321)
        ]
    assert [it.split()[1] for it in said] == [b"200", b"403"]
