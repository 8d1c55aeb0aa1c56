"""Nothing that users can call disappears."""

from pathlib import Path

import pytest

from tests.compatibility import surface


def test_all_that_was_public_still_is():
    assert len(surface.kept()) > 500
    assert sorted(surface.kept() - surface.today("tools")) == []


def lost_by(source, old, new):
    """The kept entries that an edit of a header, a module or a tool's help takes away."""
    if source.endswith(".h"):
        text, entries = Path(source).read_text(), surface.header_entries
    elif source in surface.TOOLS:
        text = surface.help_text("tools", source)

        def entries(edited):
            return surface.help_entries(source, edited)
    else:
        text = surface.read_module(source)

        def entries(edited):
            return surface.module_entries(
                "cohort", lambda module: edited if module == source else surface.read_module(module)
            )

    assert old in text
    return (surface.kept() & entries(text)) - entries(text.replace(old, new))


@pytest.mark.parametrize(
    ("source", "old", "new", "entry"),
    [
        ("pg/registry.h", "absl::Status WarmUp();", "", "cohort::Registry::WarmUp()"),
        (
            "pg/registry.h",
            "Report Destroy",
            "private: Report Destroy",
            "cohort::Registry::Destroy()",
        ),
        (
            "pg/group.h",
            "Barrier(Stream stream = nullptr)",
            "Barrier()",
            "cohort::Group::Barrier(Stream)",
        ),
        ("pg/group.h", "Stream stream = nullptr", "Stream stream", "cohort::Group::Barrier()"),
        ("pg/options.h", "on_fault = {}", "handler = {}", "cohort::Options::on_fault"),
        ("pg/attachment.h", "class Staging", "class Pool", "cohort::Staging"),
        ("pg/types.h", "kBfloat16,", "", "cohort::kBfloat16"),
        ("pg/c_api.h", "COHORT_MAX = 3", "COHORT_MAX = 5", "COHORT_MAX = 3"),
        ("pg/c_api.h", "(*on_fault)", "(*handler)", "cohort_options::on_fault"),
        ("pg/c_api.h", "(double wait_seconds)", "(void)", "cohort_stop_callbacks(double)"),
        ("cohort", '    "Witness",\n', "", "cohort.Witness"),
        ("cohort.group", "*, stream: int = 0", "*, on: int = 0", "cohort.Group.barrier(stream=)"),
        (
            "cohort.registry",
            "self, capacity:",
            "self, size:",
            "cohort.Registry.new_staging(capacity)",
        ),
        ("cohort.options", "    keep_idle: int = 0\n", "", "cohort.Options.keep_idle"),
        ("cohort-stress", "  --cycles", "  --rounds", "cohort-stress --cycles"),
    ],
)
def test_a_removal_would_be_noticed(source, old, new, entry):
    assert entry in lost_by(source, old, new)


@pytest.mark.parametrize(
    ("source", "old", "new"),
    [
        ("pg/registry.h", "WarmUp();", "WarmUp(Options more = {}); void CoolDown();"),
        ("pg/registry.h", "size_t capacity", "size_t room"),
        ("cohort.registry", "def warm_up(self)", "def warm_up(self, more=None)"),
        ("cohort-stress", "  --cycles", "  --more\n  --cycles"),
    ],
)
def test_a_compatible_change_passes(source, old, new):
    assert lost_by(source, old, new) == set()
