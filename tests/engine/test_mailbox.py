"""Items that can wait travel together, and none is ever stranded."""

import asyncio
import random
import threading

from optimum_gen.engine import mailbox
from optimum_gen.engine.mailbox import Mailbox


async def settle():
    for _ in range(5):
        await asyncio.sleep(0)


def test_only_items_behind_another_wait_and_an_urgent_one_takes_them_along(monkeypatch):
    monkeypatch.setattr(mailbox, "GATHER_SECONDS", 3600)

    async def main():
        box, taken = Mailbox(), []

        async def read():
            while True:
                taken.append(await box.take())

        reader = asyncio.create_task(read())
        for item, can_wait in enumerate([True, True, True, False]):
            await settle()
            box.put(item, can_wait)
        await settle()
        reader.cancel()
        return taken

    assert asyncio.run(main()) == [[0], [1, 2, 3]]


def test_every_item_arrives_in_order_though_none_follows_it(monkeypatch):
    monkeypatch.setattr(mailbox, "GATHER_SECONDS", 0.001)
    rng, is_taken = random.Random(0), threading.Semaphore(0)

    def write(box):
        for first in range(0, 150, 3):
            for item in range(first, first + 3):
                box.put(item, can_wait=rng.random() < 0.8)
            for _ in range(3):
                is_taken.acquire()

    async def main():
        box, taken = Mailbox(), []
        threading.Thread(target=write, args=(box,), daemon=True).start()
        while len(taken) < 150:
            items = await asyncio.wait_for(box.take(), 60)
            taken += items
            is_taken.release(len(items))
        return taken

    assert asyncio.run(main()) == list(range(150))
