"""The Inspector in Chromium at the front door, where it covers every replica."""

from playwright.async_api import expect

from tests.deploy.fleet import KEY, replica_of
from tests.inspector.browser import narrow, page  # noqa: F401
from tests.inspector.rollouts import insert, training_run
from tests.support.media import image, image_part, user
from tests.support.served import refused


async def sign_in(page, url):  # noqa: F811
    await page.goto(url)
    await page.get_by_label("Operator's key").fill(KEY)
    await page.keyboard.press("Enter")


async def test_lists_and_overviews_are_those_of_the_whole_fleet(fleet, tmp_path, page):  # noqa: F811
    run = []
    for n, (name, size) in enumerate({"r0": 90, "r1": 35, "r2": 6}.items()):
        rows = (row | {"num_tokens": row["num_tokens"] * 3**n} for row in training_run(size, per_step=30, seed=n))
        insert(tmp_path / name, rows, name)
        run += (await fleet.api.call("GET", f"/replicas/{name}/rollouts"))["rollouts"]
    with refused(400, "invalid_request"):
        await fleet.api.call("GET", "/overview")
    ids, total = page.locator("td .id"), page.locator(".figure b").first

    await sign_in(page, f"{fleet.api.url}/ui")
    for head, key in (
        (None, lambda rollout: -rollout["created_at"]),
        ("Reward", lambda rollout: (rollout["failed"], rollout["reward"])),
        ("Tokens", lambda rollout: -rollout["num_tokens"]),
    ):
        if head:
            await page.locator("th a", has_text=head).click()
        ranked = sorted(run, key=key)
        for start in (0, 50, 100):
            if start:
                await page.get_by_text("Next page").click()
            await expect(ids).to_have_text([rollout["id"] for rollout in ranked[start : start + 50]])
        await expect(page.get_by_text("Next page")).to_have_count(0)
    await page.reload()
    await expect(ids).to_have_text([rollout["id"] for rollout in ranked[100:]])

    await expect(total).to_have_text("131")
    mean = sum(rollout["num_tokens"] for rollout in run) / len(run)
    await expect(page.locator(".figures")).to_contain_text(f"{mean:,.0f} mean tokens")
    bar = page.locator("[data-plot=length] a").first
    size = int((await bar.get_attribute("aria-label")).split()[-2])
    await bar.click()
    await expect(total).to_have_text(str(size))
    await expect(ids).to_have_text([rollout["id"] for rollout in ranked[-size:][:50]])
    await page.locator("#home").click()
    await page.get_by_role("link", name="step=0: 66 rollouts").click()
    await expect(total).to_have_text("66")

    await page.route("**/replicas/r2/rollouts?*", lambda _: None, times=1)  # it is never answered
    await page.get_by_text("Refresh").click()
    await expect(page.get_by_role("alert")).to_contain_text("No answer from r2.")
    await fleet.stop("r1")
    await page.get_by_text("Refresh").click()
    await expect(page.get_by_role("alert")).to_have_text("No answer from r1. The rollouts there are left out.")
    await expect(total).to_have_text("36")
    await page.goto(f"{fleet.api.url}/replicas/r2/ui")
    await expect(total).to_have_text("6")


async def test_any_replicas_rollouts_are_read_even_when_no_engine_is_up(fleet, engine, page):  # noqa: F811
    rollouts = [await fleet.api.create(metadata={"step": 1}) for _ in range(3)]
    assert len(set(map(replica_of, rollouts))) == 3
    for rollout in rollouts:
        engine.script(f"From {replica_of(rollout)}.")
        await fleet.api.turn(rollout, None, [user(image_part(image()))])
    await engine.stop()
    for name in ("r0", "r1", "r2"):
        await fleet.until(name, "not_ready")

    await sign_in(page, f"{fleet.api.url}/ui#view=side-by-side&order=oldest")
    await expect(page.locator(".answer .text")).to_have_text([f"From {replica_of(each)}." for each in rollouts])
    await narrow(page, rollouts[1])
    await expect(page.locator(".tokens figcaption")).to_contain_text("image 64×64")
