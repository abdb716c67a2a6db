"""A pretend model and device for the scheduler, without torch: a cell of the cache holds the text up to it."""

from collections import Counter

from optimum_gen.cache.pages import GONE, SCRATCH
from optimum_gen.cache.states import idle_move
from optimum_gen.engine.batch import ON_DEVICE, TokenResult, attended_pages
from optimum_gen.engine.scheduler import Scheduler
from optimum_gen.engine.scoring import Scoring
from optimum_gen.engine.shapes import CardPageShapes
from optimum_gen.engine.speculative.drafter import Drafter
from optimum_gen.params import SamplingParams
from optimum_gen.request import Request, ScoreTask, TokenPrompt
from optimum_gen.text.vocabulary import Vocabulary
from support.states import state_of

EOS, POISON, MAX_LENGTH = 0, 9, 48
VOCABULARY = Vocabulary(None, frozenset({EOS}))


def ranked(text):
    """The pretend model's next tokens, best first. Few, so that texts repeat and share prefixes."""
    if POISON in text:
        return [TokenResult(-1, float("nan"))]
    salt, *seen = text
    code = hash((salt is None, *seen))  # the hash of a string, or of None, differs from run to run
    tokens = [1 + (code >> 8) % 3, 4, 5, EOS, 6, 7]
    tokens = [EOS, *tokens[:3], 6, 7] if code % 29 == 0 else tokens
    return [TokenResult(token, -rank / 3 - code % 97 / 970, score=-rank / 3) for rank, token in enumerate(tokens)]


class Device:
    """Checks every read and write of a batch, and computes from the cache alone."""

    def __init__(self, scheduler):
        self.scheduler, self.size, self.cells, self.history = scheduler, scheduler.pages.size, {}, {}
        self.window_cells = {}
        self.states = {}  # by row, the text that a recurrent layer has read

    def run(self, batch):
        for source, target, count, is_windowed in batch.copies:
            cells = self.window_cells if is_windowed else self.cells
            cells |= {(target, at): cells.get((source, at)) if at < count else None for at in range(self.size)}
        holders = Counter(page for each in self.scheduler.running for table in each.tables() for page in table.pages)
        assert all(self.scheduler.pages._holders[page] == count for page, count in holders.items() if page != GONE)
        assert self.scheduler.pages.available == self.scheduler.pages.count - len(holders.keys() - {GONE})
        if not batch.column:
            self.texts = {row: self.write(work, holders) for row, work in batch.rows.items()}
            if self.scheduler.shapes.layer_window:
                self.write_windows(batch)
        texts = self.texts
        self.move_states({row: work for row, work in batch.rows.items() if work.move})
        results = {
            work.request: [ranked(text)[0] for text in texts[row]] for row, work in batch.rows.items() if work.targets
        }
        for row, sequence in batch.picks.items():
            options = ranked(texts[row][batch.column if batch.shape.decodes else -1])
            self.history[sequence.sampler_rows[0], sequence.num_sampled % 8] = options[0]
            results |= {sequence: options} if sequence.is_beam else {}
        for sequence, count in batch.reads.items():
            first = len(sequence.token_ids)
            history = self.download if batch.reads_download else self.history
            results[sequence] = [history[sequence.sampler_rows[0], (first + at) % 8] for at in range(count)]
        self.download = dict(self.history) if batch.downloads else None
        return results

    def write(self, work, holders):
        request, window, texts = work.request, self.scheduler.shapes.window or MAX_LENGTH, []
        for position, token in enumerate(work.tokens, work.start):
            if token == ON_DEVICE:
                token = max(self.history[request.sampler_rows[0], (request.num_sampled - 1) % 8].token, 0)
            seen = [self.cells[self.place(request, at)] for at in range(max(position - window + 1, 0), position)]
            text = (*(seen[-1] if seen else [request.salt]), token)
            assert all(cell == text[: len(cell)] for cell in seen) and len(text) == position + 2
            assert text[0] == request.salt
            assert holders[self.place(request, position)[0]] == 1, "a shared page was written"
            self.cells[self.place(request, position)] = text
            texts.append(text)
        return texts

    def write_windows(self, batch):
        """The windowed layers see the same texts in their own pool, within the step's shorter list."""
        shapes, size = self.scheduler.shapes, self.size
        tables = [table for each in self.scheduler.running for table in each.tables()]
        holders = Counter(page for table in tables for page in table.window_pages if page != GONE)
        assert self.scheduler.window_pages_held == len(holders)
        for row, work in batch.rows.items():
            pages = work.request.table.window_pages
            for position, text in enumerate(self.texts[row], work.start):
                for at in range(max(position + 1 - shapes.layer_window, 0), position):
                    assert self.window_cells[pages[at // size], at % size] == text[: at + 2]
                assert holders[pages[position // size]] == 1, "a shared page was written"
                self.window_cells[pages[position // size], position % size] = text
        if batch.shape.in_place:
            attended = set().union(*attended_pages(batch.rows.values(), size, is_windowed=True)) - {GONE}
            assert len(attended) < shapes.windowed_shape(batch.shape).context_len // size

    def move_states(self, works):
        """All rows are read before any is written."""
        zero, nowhere = idle_move(self.scheduler.shapes.states)
        for row, work in works.items():
            assert self.states[work.move.source] == self.texts[row][0][:-1] if work.start else work.move.source == zero
        targets = [work.move.target for work in works.values() if work.move.target != nowhere]
        assert len(set(targets)) == len(targets) and all(target < zero for target in targets)
        self.states |= {work.move.target: self.texts[row][-1] for row, work in works.items()}

    def place(self, request, position):
        page = request.table.pages[position // self.size]
        assert page not in (GONE, SCRATCH)
        return page, position % self.size


def state(request):
    made = state_of(request, VOCABULARY)
    made.request = request  # so that it can be run again, alone
    return made


def sequence(prompt, new=4, streams=False, **settings):
    params = SamplingParams(max_new_tokens=new, length_penalty=1.0, **settings)
    return state(Request.to_generate(prompt, params, streams))


def random_request(chance):
    prompt = [1, 2, 3, 1, 2, 3, 3, 2, 1, 1, 2, 2, 3, 3, 1, 3, 2, 1][: chance.randint(0, 18)]
    prompt += chance.choices([1, 2, 3, POISON], [30, 30, 30, 1], k=chance.randint(1, 12))
    salt, kind = chance.choice([None, None, "other"]), chance.random()
    if kind < 0.15:
        return state(
            Request(TokenPrompt(prompt), ScoreTask([[4] * chance.randint(1, 12) for _ in range(chance.randint(1, 3))]))
        )
    return sequence(prompt, chance.randint(1, 18), kind > 0.9, cache_salt=salt, num_beams=1 + (kind < 0.3))


def answer(request):
    if request.error:
        return "failed"
    return (
        [score.token_logprobs for score in request.output().result]
        if isinstance(request, Scoring)
        else request.token_ids
    )


def new_scheduler(kind=CardPageShapes, max_rows=4, read_interval=1, **fields):
    fields = {"page_size": 4, "shares_prefixes": True, "max_length": MAX_LENGTH, "prefill_chunk": 8} | fields
    scheduler = Scheduler(kind(max_rows=max_rows, **fields), Drafter(1000), read_interval)
    return scheduler, Device(scheduler)


def finish(scheduler, device, *requests):
    batches = []
    for request in requests:
        scheduler.submit(request)
    while not scheduler.idle:
        batches.append(scheduler.plan())
        scheduler.commit(batches[-1], device.run(batches[-1]))
    return batches


def alone(request):
    twin = state(request.request)
    finish(*new_scheduler(shares_prefixes=False), twin)
    return answer(twin)
