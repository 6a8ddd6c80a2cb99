"""Many finished rollouts, written straight into a data folder's index. They have totals and no turns."""

import json
import random
import sqlite3
from contextlib import closing


def insert(data_dir, rows, replica="r0"):
    """Each row has columns of the index's `rollouts`. `metadata` and `weight_versions` are Python values."""
    with closing(sqlite3.connect(data_dir / "index.sqlite3")) as db, db:
        (first,) = db.execute("SELECT count(*) FROM rollouts").fetchone()
        for n, row in enumerate(rows, first):
            row = {"id": f"{replica}_{n:024x}", "created_at": 1.8e9 + n, "metadata": {}, "weight_versions": []} | row
            row = {"updated_at": row["created_at"] + 5 + n % 90} | row
            for name in ("metadata", "weight_versions"):
                row[name] = json.dumps(row[name], separators=(",", ":"), ensure_ascii=False)
            names, marks = ", ".join(f'"{name}"' for name in row), ", ".join("?" * len(row))
            seq = db.execute(f"INSERT INTO rollouts ({names}) VALUES ({marks})", [*row.values()]).lastrowid
            db.execute("INSERT INTO options VALUES (?, ?)", (seq, b"{}"))


def training_run(count, per_step=512, seed=0):
    """Rows in groups of eight, whose reward rises with the step."""
    chance = random.Random(seed)
    for n in range(count):
        step, sampled = n // per_step, int(chance.lognormvariate(6, 0.7))
        failed = chance.random() < 0.03
        skill = 0.2 + 0.6 * n / count
        yield {
            "group": f"task-{n // 8}",
            "metadata": {"run": "grpo-7", "step": step, "env": ("maths", "code", "web")[n // 8 % 3], "task": n // 8},
            "finished": 1,
            "failed": failed,
            "reward": None if failed else round(min(max(chance.gauss(skill, 0.25), 0), 1), 3),
            "num_turns": chance.randint(1, 12),
            "num_tokens": sampled + int(chance.lognormvariate(8, 0.5)),
            "num_sampled": sampled,
            "num_cut": chance.random() < 0.08,
            "num_forks": chance.random() < 0.05,
            "num_bad_calls": 2 * (chance.random() < 0.1),
            "weight_versions": [str(step - 1), str(step)] if step and chance.random() < 0.2 else [str(step)],
        }
