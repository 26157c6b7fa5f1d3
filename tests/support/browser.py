"""Drives JupyterLab in the system's Chromium, through Playwright."""

import contextlib
import shutil

from playwright.sync_api import expect, sync_playwright

from tests.support.needs import need

TIMEOUT_MS = 60_000
expect.set_options(timeout=TIMEOUT_MS)


@contextlib.contextmanager
def chromium():
    """Yields a browser. Playwright allows only one at a time in a thread."""
    program = next(filter(None, map(shutil.which, ["chromium", "chromium-browser"])), None)
    need(program, "the browser tests need Chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program)
        try:
            yield browser
        finally:
            browser.close()


class Tab:
    """A tab with JupyterLab, or with Notebook 7 given `route="notebooks/NAME"`."""

    def __init__(self, browser, server, route="lab", width=1400, height=1000, **options):
        self.page = browser.new_page(viewport={"width": width, "height": height}, **options)
        self.page.set_default_timeout(TIMEOUT_MS)
        self.sidebar = self.page.get_by_role("region", name="GPU Monitor")
        self.status = self.page.locator(".tfa-status")
        self.dialog = self.page.locator(".jp-Dialog")
        self.page.goto(f"{server.url}{route}?token={server.token}")
        self._await_start()

    def _await_start(self):
        self.page.wait_for_function("window.jupyterapp")
        self.page.evaluate("jupyterapp.restored.then(() => null)")
        expect(self.page.locator("#jupyterlab-splash")).to_have_count(0)

    def reload(self):
        self.page.reload()
        self._await_start()

    def command(self, name, wait=True, **arguments):
        """Runs one of JupyterLab's commands."""
        call = "jupyterapp.commands.execute(name, args).then(() => null)"
        self.page.evaluate(f"([name, args]) => {'' if wait else 'void '}{call}", [name, arguments])

    def show_sidebar(self):
        self.command("tfalloc-magic:show")
        expect(self.sidebar).to_be_visible()

    def open(self, path):
        """Opens a notebook, and waits for its kernel."""
        self.command("docmanager:open", path=path)
        self.await_kernel()

    def await_kernel(self):
        self.page.wait_for_function(
            "jupyterapp.shell.currentWidget?.sessionContext?.session?.kernel?.status === 'idle'"
        )

    def run_all(self):
        """Starts all cells of the notebook in front, and does not wait for them."""
        self.command("notebook:run-all-cells", wait=False)

    def owner(self, name):
        """Returns the sidebar's entry for a notebook or another program."""
        heading = self.page.locator("summary > :is(:first-child, .tfa-cut)", has_text=name)
        return self.sidebar.locator(".tfa-owner").filter(has=heading)

    def unfold(self, row):
        """Opens a GPU's or a notebook's row, and returns it."""
        if row.locator("details").get_attribute("open") is None:
            row.locator("summary").click(position={"x": 10, "y": 12})
        return row

    def close_documents(self):
        """Closes every document, without asking to save it."""
        self.page.evaluate("[...jupyterapp.shell.widgets('main')].forEach(w => w.dispose())")

    def close(self):
        self.page.context.close()
