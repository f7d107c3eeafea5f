"""What a user takes from an assessment's pages."""

import html
import json
import re
import shlex


def job_of(page):
    text = re.search(r'type="application/json"[^>]*>(.*?)</script>', page.read_text("utf-8"), re.S)
    return json.loads(text[1])


def commands_on(out):
    page = (out / "assessment.html").read_text("utf-8")
    return [shlex.split(html.unescape(x))[1:] for x in re.findall("<pre>(.*?)</pre>", page)]
