"""Prefect's real UI in Chromium. The screenshots stay in the test's folder, to be looked at."""

import pytest

from support import wait_for, write_tree
from support.browser import browser_page
from support.deployed import served
from support.project import NODESTAGE

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]


def test_start_cancel_and_retry_a_run(project):
    project.set(name="<b>bold</b>").dataset(write_tree(project.folder / "source", {"f": "1"}))
    project.script(
        """
        print("<u>said</u> by", node, flush=True)
        (notes / "ready").touch()
        until(lambda: resume or Path(env["NODESTAGE_SAVE_FLAG"]).exists())
        if rank == 0:
            (checkpoints / "*c*").write_text("saved")
        """
    )
    with served(NODESTAGE, project, project.file) as (api, url), browser_page() as page:

        def look(name, text):
            page.get_by_text(text).first.wait_for()
            page.screenshot(path=project.folder / f"{name}.png", full_page=True)

        def choose(action):
            page.get_by_role("button", name="Open menu").first.click()
            page.get_by_role("menuitem", name=action).click()
            page.get_by_role("alertdialog").get_by_role("button").last.click()
            page.get_by_role("alertdialog").wait_for(state="hidden")

        page.goto(f"{url}/v2/deployments")
        page.get_by_role("link", name="train", exact=True).click()
        page.get_by_role("button", name="Run", exact=True).click()
        page.get_by_text("Custom run").click()
        page.get_by_role("tab", name="Change").nth(3).click()
        page.get_by_role("tabpanel", name="Change").locator("textarea").fill("a:1,_b_:1")
        look("form", "As in the job file")
        page.get_by_role("button", name="Submit").click()
        project.wait_for_note("ready")
        (run,) = (each["id"] for each in api.runs_of("train"))

        at = f"{url}/v2/runs/flow-run/{run}"
        page.goto(f"{at}?tab=Logs")
        page.get_by_text("Oldest to newest").click()
        page.get_by_text("Newest to oldest").click()
        look("running", "<u>said</u> by _b_")
        choose("Cancel")
        assert api.wait(run)["type"] == "CANCELLED"
        wait_for(lambda: not project.leftovers(), 60, "the clean-up")

        page.goto(at)
        choose("Retry")
        assert api.wait(run)["type"] == "COMPLETED"
        assert "resuming from" in api.log(run)

        page.goto(f"{at}?tab=Artifacts")
        look("artifacts", "b-bold-b-results")
        found = {each["key"]: each["id"] for each in api.post("/artifacts/filter")}
        page.goto(f"{url}/v2/artifacts/artifact/{found['b-bold-b-staging']}")
        look("staging", "_b_")
        page.goto(f"{url}/v2/artifacts/artifact/{found['b-bold-b-results']}")
        look("results", "/*c*")
        page.goto((project.output / "report.html").as_uri())
        look("report", "<b>bold</b>")
