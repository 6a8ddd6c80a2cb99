"""The list and its overview in Chromium: from a run of many steps to the rollouts that went wrong."""

import random

import pytest
from playwright.async_api import expect

from tests.inspector.browser import narrow
from tests.inspector.rollouts import insert, training_run
from tests.support.media import image, image_part, user


@pytest.fixture
async def run(api, tmp_path):
    """The summaries of 368 rollouts over four steps, oldest first."""
    insert(tmp_path / "data", training_run(368, per_step=96))
    return (await api.call("GET", "/rollouts?limit=1000"))["rollouts"]


async def shows(page, rollouts):
    """In this order."""
    await expect(page.locator("td .id")).to_have_text([rollout["id"] for rollout in rollouts[:50]])
    await expect(page.locator(".figure b").first).to_have_text(str(len(rollouts)))


async def test_a_click_on_any_figure_narrows_the_list_to_what_it_counted(api, run, page):
    await page.goto(f"{api.url}/ui")
    await shows(page, run[::-1])
    rewards = [rollout["reward"] for rollout in run if not rollout["failed"]]
    await expect(page.locator(".figures")).to_contain_text(f"{sum(rewards) / len(rewards):.3g} mean reward")
    for name, field in (
        ("failed", "failed"),
        ("cut", "num_cut"),
        ("forked", "num_forks"),
        ("bad call", "num_bad_calls"),
    ):
        flagged = [rollout for rollout in run[::-1] if rollout[field]]
        await page.locator(".figure", has_text=f"{round(100 * len(flagged) / len(run), 1):g}% {name}").click()
        await shows(page, flagged)
        await page.locator(".chip.active").click()
        await shows(page, run[::-1])

    await page.get_by_role("link", name="step=2: 96 rollouts").click()
    await shows(page, step := [rollout for rollout in run[::-1] if rollout["metadata"]["step"] == 2])
    await expect(page.get_by_label("By", exact=True)).to_have_value("group")
    await page.get_by_role("link", name="weights 1:").click()
    await shows(page, [rollout for rollout in step if "1" in rollout["weight_versions"]])
    await page.go_back()
    await shows(page, step)

    groups = {rollout["group"]: [each for each in step if each["group"] == rollout["group"]] for rollout in step}
    await page.get_by_label("Plot").select_option("sampled")
    longest = max(groups, key=lambda name: sum(rollout["num_sampled"] for rollout in groups[name]))
    await expect(page.locator("[data-plot=by] a").last).to_have_accessible_name(f"group={longest}: 8 rollouts")
    await page.locator("[data-plot=by] a").last.click()
    await shows(page, groups[longest])


@pytest.mark.parametrize(("plot", "field"), [("reward", "reward"), ("length", "num_tokens")])
async def test_a_histogram_has_every_rollout_in_one_bar(api, run, page, plot, field):
    await page.goto(f"{api.url}/ui#order={field.removeprefix('num_')}")
    ranked = sorted((rollout for rollout in run if rollout[field] is not None), key=lambda rollout: rollout[field])
    bars = page.locator(f"[data-plot={plot}] a")
    await expect(bars.first).to_be_visible()
    sizes = [int(label.split()[-2]) for label in await bars.evaluate_all("bars => bars.map(bar => bar.ariaLabel)")]
    assert sum(sizes) == len(ranked) and len(sizes) > 5
    for at in (0, 3, len(sizes) - 1):
        await bars.nth(at).click()
        await shows(page, ranked[sum(sizes[:at]) :][: sizes[at]])
        await page.go_back()
        await expect(page.locator(".figure b").first).to_have_text("368")


async def test_it_sorts_across_pages_and_back_finds_the_place(api, run, page):
    await page.goto(f"{api.url}/ui")
    ids, pane = page.locator("td .id"), page.locator(".list")
    for head, key in (
        ("Reward", lambda rollout: (rollout["failed"], rollout["reward"])),
        ("Reward", lambda rollout: (rollout["failed"], -(rollout["reward"] or 0))),
        ("Duration", lambda rollout: rollout["created_at"] - rollout["updated_at"]),
        ("Created", lambda rollout: -rollout["created_at"]),
        ("Tokens", lambda rollout: -rollout["num_tokens"]),
        ("Sampled", lambda rollout: -rollout["num_sampled"]),
    ):
        await page.locator("th a", has_text=head).click()
        await shows(page, ranked := sorted(run, key=key))
    await expect(page.locator("tbody tr").first).to_contain_text(
        f"{ranked[0]['num_tokens']:,}{ranked[0]['num_sampled']:,}"
    )

    await page.get_by_text("Next page").click()
    await expect(ids).to_have_text([rollout["id"] for rollout in ranked[50:100]])
    await expect(ids.first).to_be_in_viewport()
    await ids.nth(40).scroll_into_view_if_needed()
    place = await pane.evaluate("pane => pane.scrollTop")
    await ids.nth(40).click()
    await expect(page.get_by_text("No turns yet.")).to_be_visible()
    await page.go_back()
    await expect(ids.nth(40)).to_be_focused()
    assert await pane.evaluate("pane => pane.scrollTop") == place > 0
    await page.go_back()
    await expect(page.get_by_text("1–50")).to_be_in_viewport()


async def test_filters_are_typed_as_their_chips_spell_them(api, run, page):
    await page.goto(f"{api.url}/ui")
    box, chips = page.get_by_label("Filter"), page.locator(".chip.active")
    for text, spelled, matches in (
        ("group=task-13", ["group=task-13"], lambda rollout: rollout["group"] == "task-13"),
        ("metadata.step=3", ["step=3"], lambda rollout: rollout["metadata"]["step"] == 3),
        ("step = 0, env=web", ["step=0", "env=web"], lambda rollout: rollout["metadata"]["task"] in (2, 5, 8, 11)),
        ("reward>0 cut", ["reward>0", "cut=true"], lambda rollout: rollout["reward"] and rollout["num_cut"]),
        ("reward=1 tokens>3,000", ["reward=1", "tokens>=3001"], lambda r: r["reward"] == 1 and r["num_tokens"] > 3000),
    ):
        await narrow(page, text)
        await expect(chips).to_have_text(spelled)
        await shows(page, list(filter(matches, run[::-1])))
        await expect(box).to_be_focused()
        await page.locator("#home").click()
        await shows(page, run[::-1])

    for text, why in (("step12", "Write NAME=VALUE"), ("cut=yes", "true or false"), ("reward<low", "takes a number")):
        await narrow(page, text)
        await expect(page.get_by_role("alert")).to_contain_text(why)
        await expect(box).to_have_value(text)
        await expect(box).to_be_focused()
        await shows(page, run[::-1])
    await narrow(page, "min_version=new")  # only the service knows that this is wrong
    await expect(page.get_by_role("alert")).to_contain_text("min_version")
    await expect(box).to_be_focused()
    await chips.click()
    await shows(page, run[::-1])


async def test_any_filters_can_be_typed_back_from_their_chips(api, page):
    await page.goto(f"{api.url}/ui")
    chance, cases = random.Random(0), []
    pieces = ["a", "cut", "group", "reward", "metadata.", " ", ",", "&", "=", "<", ">", '"', "\\", "é", "1"]
    for _ in range(1000):
        texts = ["".join(chance.choices(pieces, k=chance.randint(0, 4))) for _ in range(5)]
        filters = {f"metadata.{texts[0]}": texts[1], "group": texts[2], f"metadata.{texts[3]}": texts[4]}
        cases.append(filters | {"max_reward": chance.choice(["0.5", "0.49999999999999994", "-5e-324"])})
    typed_back = """async cases => {
        const { parseFilters, spellFilters } = await import('./ui/filters.js');
        return cases.map(each => parseFilters(spellFilters(Object.entries(each)).map(chip => chip.text).join(' ')));
    }"""
    assert await page.evaluate(typed_back, cases) == cases


async def test_metadata_keeps_its_spelling_and_all_of_it_can_be_opened(api, page):
    await page.goto(f"{api.url}/ui")
    await expect(page.get_by_text("No rollouts yet")).to_be_visible()
    odd = {"task": 2**63 - 1, "rate": 1.0, "query": "a=b #d", "reward": "high"}
    rollout, other = await api.create(metadata={f"key{n}": n for n in range(8)} | odd), await api.create()
    await page.get_by_text("Refresh").click()
    for chip in ("task=9223372036854775807", "rate=1.0", "query=a=b #d", "metadata.reward=high"):
        await expect(page.locator("td .id")).to_have_count(2)
        await page.get_by_role("button", name="+4").click()
        await page.locator("td").get_by_text(chip).click()
        await expect(page.locator("td .id")).to_have_text([rollout])
        await page.locator("#home").click()
    await narrow(page, "key1=2")
    await expect(page.get_by_text("No rollout matches.")).to_be_visible()
    await narrow(page, f" {other} ")
    await expect(page.get_by_text("No turns yet.")).to_be_visible()


async def test_a_group_is_read_side_by_side(api, engine, page):
    await api.create(group="g", metadata={"step": 1})
    question, rollouts = user(image_part(image()), "Which colour?"), []
    for reward, replies in ((0.0, ["Blue.", "Green."]), (1.0, ["Red."]), (0.5, ["Pink.", "Red."])):
        rollouts.append(rollout := await api.create(group="g", metadata={"step": 2}))
        engine.script(*replies)
        turn = await api.turn(rollout, None, [question])
        if replies[1:]:
            turn = await api.turn(rollout, turn, f"Not {replies[0]}")
        await api.finish(rollout, reward=reward)

    await page.goto(f"{api.url}/ui#metadata.step=2")
    await page.get_by_label("Read this group side by side").first.click()
    await expect(page.locator(".heads .id")).to_have_text([rollouts[n] for n in (1, 2, 0)])
    await expect(page.locator(".heads .badge")).to_have_text(["+0.5", "-0.5"])
    await expect(page.locator(".shared .text")).to_have_text(["Which colour?"])
    await expect(page.locator(".shared figcaption")).to_contain_text("64×64")
    texts = ["Red.", "Pink.", "Blue.", "Not Pink.", "Red.", "Not Blue.", "Green."]
    await expect(page.locator(".cell .text")).to_have_text(texts)
    lefts = await page.locator(".answer").evaluate_all("cells => cells.map(cell => cell.getBoundingClientRect().left)")
    assert lefts[0] < lefts[1] == lefts[3] < lefts[2] == lefts[4]
    await page.locator(".answer", has_text="Pink").locator(".fact a").click()
    await expect(page.locator("#crumb")).to_have_text(rollouts[2])
    await expect(page.locator(".found")).to_be_in_viewport()


async def test_back_finds_the_place_side_by_side(api, page):
    for _ in range(6):
        rollout, turn = await api.create(), None
        for n in range(20):
            turn = await api.turn(rollout, turn, f"Step {n}")
    await page.goto(f"{api.url}/ui#view=side-by-side")
    row = page.locator(".slot").nth(12)
    await row.evaluate("row => row.scrollIntoView()")
    await row.get_by_text("#13").last.click()
    await expect(page.locator(".row[aria-current] b")).to_have_text("#13")
    await page.go_back()
    await expect(row.get_by_text("#13").last).to_be_in_viewport()
