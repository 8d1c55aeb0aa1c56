"""Counts the test cases of one Bazel run: count_tests.py BUILD_EVENT_FILE BAZEL_STATUS."""

import json
import sys
from collections import Counter
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlparse
from xml.etree import ElementTree


def count_target(label: str, result: dict[str, Any]) -> Counter[str]:
    """Counts one target's cases. A target that failed counts as a failure whatever its XML says."""
    counts: Counter[str] = Counter()
    for output in result.get("testActionOutput", []):
        if output["name"] != "test.xml":
            continue
        for case in ElementTree.parse(unquote(urlparse(output["uri"]).path)).iter("testcase"):
            skipped = case.find("skipped")
            if case.find("failure") is not None or case.find("error") is not None:
                counts["failed"] += 1
            elif skipped is not None:
                counts["skipped"] += 1
                reason = skipped.get("message", "").strip().splitlines()[-1:]
                print(f"skipped {label} {case.get('name')}: {''.join(reason)}")
            else:
                counts["passed"] += 1
    if result["status"] != "PASSED":
        counts["failed"] = max(counts["failed"], 1)
    return counts


def main() -> int:
    status = int(sys.argv[2])
    counts: Counter[str] = Counter()
    for line in Path(sys.argv[1]).read_text().splitlines():
        event = json.loads(line)
        if "testResult" in event:
            counts += count_target(event["id"]["testResult"]["label"], event["testResult"])
    failed = max(counts["failed"], 1 if status else 0)
    skipped = f", {counts['skipped']} skipped" if counts["skipped"] else ""
    print(f"{counts['passed']} passed, {failed} failed{skipped}")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
