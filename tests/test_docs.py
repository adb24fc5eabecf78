import json
import re
from pathlib import Path

import pytest

from docs.generate import settings_page
from pbprior.certificate.migrate import RECORDS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_generated_pages_are_up_to_date():
    def fields(schema):  # The rest depends on the version of pydantic.
        return {name: sorted(part["properties"]) for name, part in schema["$defs"].items()}

    assert (ROOT / "docs/settings.md").read_text(encoding="utf-8") == settings_page()
    published = json.loads((ROOT / "docs/certificate.schema.json").read_bytes())
    assert fields(published) == fields(RECORDS.json_schema())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    text = page.read_text(encoding="utf-8")
    for file, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists(), file
        if heading:
            titles = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]
