"""Drives the installed Chromium or Firefox with Selenium."""

import base64
import shutil
from urllib.parse import urlencode

from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.common.print_page_options import PrintOptions
from selenium.webdriver.support.wait import WebDriverWait

# Each browser's executable and driver. With both paths, Selenium downloads nothing.
PROGRAMS = {"chromium": ("chromium", "chromedriver"), "firefox": ("firefox-esr", "geckodriver")}
_TIMEOUT_SECONDS = 30


def list_missing_programs(browser_name):
    return [program for program in PROGRAMS[browser_name] if not shutil.which(program)]


class Browser:
    def __init__(self, name, download_directory):
        self.name = name
        executable, driver_path = map(shutil.which, PROGRAMS[name])
        if name == "chromium":
            options = webdriver.ChromeOptions()
            # Chromium's sandbox does not start as root.
            options.add_argument("--no-sandbox")
            driver_class, service_class = webdriver.Chrome, webdriver.ChromeService
        else:
            options = webdriver.FirefoxOptions()
            driver_class, service_class = webdriver.Firefox, webdriver.FirefoxService
        options.add_argument("--headless")
        options.binary_location = executable
        options.enable_bidi = True
        self.driver = driver_class(options, service_class(driver_path))
        self.download_directory = download_directory
        self.driver.browser.set_download_behavior(allowed=True, destination_folder=str(download_directory))
        self.script_errors = []
        self.driver.script.add_javascript_error_handler(lambda error: self.script_errors.append(error))

    def open_view(self, report_directory, state=(), size=(1280, 800)):
        viewport = {"width": size[0], "height": size[1]}
        self.driver.get("about:blank")
        self.driver.browsing_context.set_viewport(context=self.driver.current_window_handle, viewport=viewport)
        self.driver.get(f"{(report_directory / 'index.html').as_uri()}#{urlencode(state)}")
        self.find_element("h1")

    def wait_until(self, predicate):
        return WebDriverWait(self.driver, _TIMEOUT_SECONDS, poll_frequency=0.02).until(lambda _: predicate())

    def find_element(self, selector, text=""):
        """Wait for the first element that matches `selector` and contains `text`."""
        script = "return [...document.querySelectorAll(arguments[0])].find((e) => e.textContent.includes(arguments[1]))"
        return self.wait_until(lambda: self.driver.execute_script(script, selector, text))

    def follow_link(self, selector, text=""):
        """Click a link, and wait until its view has replaced the current one."""
        view = self.driver.find_element(By.CSS_SELECTOR, "main > div")
        self.find_element(selector, text).click()
        self.wait_until(lambda: self.driver.find_element(By.CSS_SELECTOR, "main > div") != view)

    def read_texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map((element) => element.textContent)"
        return self.driver.execute_script(script, selector)

    def evaluate(self, expression, *arguments):
        """`expression` may use `args`. Firefox hides the page's constants from a script that is not run by `eval`."""
        script = "const [source, ...args] = arguments; return window.eval(`(...args) => (${source})`)(...args)"
        return self.driver.execute_script(script, expression, *arguments)

    def press_key(self, key, modifier=None):
        actions = webdriver.ActionChains(self.driver)
        (actions.key_down(modifier).send_keys(key).key_up(modifier) if modifier else actions.send_keys(key)).perform()

    def print_pdf(self, file):
        options = PrintOptions()
        options.orientation = "landscape"
        # Shrinking would hide a table that is too wide.
        options.shrink_to_fit = False
        file.write_bytes(base64.b64decode(self.driver.print_page(options)))
        return file
