"""A job that embeds: from records to texts, and from vectors to results."""

from dataclasses import dataclass

from optimum_gen.errors import InputError
from optimum_gen.inputs.pooling import PoolingProcessor, TooLongError
from optimum_gen.jobs.fields import Record
from optimum_gen.jobs.job import Outline, Planned, RecordPlanner, Started, carried
from optimum_gen.jobs.output import Result, heading
from optimum_gen.request import Output
from optimum_gen.text.detokenizer import decode


@dataclass
class EmbeddingPlanner(RecordPlanner):
    """Tokenizes and checks texts to embed. It needs no weights."""

    processor: PoolingProcessor
    max_input_tokens: int  # longer texts are truncated to this. With 0, one that is too long gets an error
    outline: Outline
    where: str  # such as "texts.csv, line"

    def start(self, planned: Planned) -> Started:
        assert planned.request is not None
        return Started(planned.position, [planned.request], lambda outputs: _result(planned, *outputs))

    def _plan(self, index: int, record: Record) -> Planned:
        if record.prompt is None:
            raise InputError("it is a chat, and only texts can be embedded")
        if settings := sorted(record.settings | record.chat_options):
            raise InputError(f"its {settings[0]} is a setting for generating. Drop it, or name it in --keep_columns")
        result = heading(record)
        try:
            [request] = self.processor.embed_requests(record.prompt)
            is_cut = 0 < self.max_input_tokens < request.max_length
        except TooLongError as error:
            if not self.max_input_tokens:
                return Planned(index, result | {"error": str(error)} | carried(record.columns))
            is_cut = True
        if is_cut:
            [request] = self.processor.embed_requests(record.prompt, truncate=self.max_input_tokens)
            kept = request.prompt.token_ids
            result["truncated_prompt"] = decode(self.processor.tokenizer, kept, skip_special_tokens=True)
        self.outline.add(request, self.processor)
        return Planned(index, result, columns=record.columns, request=request)


def _result(planned: Planned, last: Output) -> Result:
    assert planned.request is not None
    if last.error:
        return planned.result | {"error": str(last.error)} | carried(planned.columns)
    made = {"embedding": last.unwrap()[0], "prompt_tokens": planned.request.max_length}
    return planned.result | made | carried(planned.columns)
