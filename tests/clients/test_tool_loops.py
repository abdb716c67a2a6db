"""Each client asks a question, runs the tool that the model calls, and gets an answer that holds the tool's result."""

import asyncio
import json

import agents
import anthropic
import litellm
import openai
import pydantic_ai
import pytest
from clients.task import GRANITE, MAX_TOKENS, MAX_TURNS, QUESTION, Weather
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider
from transformers.utils import get_json_schema

pytestmark = pytest.mark.parametrize("streams", [False, True], ids=["plain", "streamed"])
GREEDY = {"temperature": 0}  # Anthropic's client has no such keyword, so there it goes in `extra_body`


def openai_client(server):
    return openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key=server.key, max_retries=0)


@pytest.mark.parametrize("route", ["responses", "stored responses", "chat"])
def test_openai_agents(granite, route, streams):
    weather = Weather()

    async def run():
        async with openai_client(granite) as client:
            model_class = agents.OpenAIChatCompletionsModel if route == "chat" else agents.OpenAIResponsesModel
            agent = agents.Agent(
                name="forecaster",
                model=model_class(GRANITE, client),
                model_settings=agents.ModelSettings(max_tokens=MAX_TOKENS, **GREEDY),
                tools=[agents.function_tool(weather.tool)],
            )
            keys = {"max_turns": MAX_TURNS, "auto_previous_response_id": route == "stored responses"}
            if not streams:
                return (await agents.Runner.run(agent, QUESTION, **keys)).final_output
            result = agents.Runner.run_streamed(agent, QUESTION, **keys)
            async for _ in result.stream_events():
                pass
            return result.final_output

    weather.check(asyncio.run(run()))


def test_anthropic(granite, streams):
    weather = Weather()
    with anthropic.Anthropic(base_url=granite.url, api_key=granite.key, max_retries=0) as client:
        message = client.beta.messages.tool_runner(
            model=GRANITE,
            max_tokens=MAX_TOKENS,
            max_iterations=MAX_TURNS,
            messages=[{"role": "user", "content": QUESTION}],
            tools=[anthropic.beta_tool(weather.tool)],
            stream=streams,
            extra_body=GREEDY,
        ).until_done()
    weather.check(message.content[0].text)


@pytest.mark.parametrize(("provider", "path"), [("openai", "/v1"), ("anthropic", "")], ids=["chat", "messages"])
def test_litellm(granite, provider, path, streams):
    weather = Weather()
    messages = [{"role": "user", "content": QUESTION}]
    for _ in range(MAX_TURNS):
        answer = litellm.completion(
            f"{provider}/{GRANITE}",
            messages,
            api_base=granite.url + path,
            api_key=granite.key,
            tools=[get_json_schema(weather.tool)],
            max_tokens=MAX_TOKENS,
            stream=streams,
            **GREEDY,
        )
        message = (litellm.stream_chunk_builder(list(answer)) if streams else answer).choices[0].message
        if not message.tool_calls:
            break
        messages.append(message)
        for call in message.tool_calls:
            result = weather.tool(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    weather.check(message.content)


@pytest.mark.parametrize("route", ["chat", "responses", "messages"])
def test_pydantic_ai(granite, route, streams):
    weather = Weather()

    async def ignore_events(_, events):
        async for _ in events:
            pass

    async def run():
        if route == "messages":
            older = {"anthropic-version": "2023-06-01"}  # with a later one, pydantic-ai drops the temperature
            client = anthropic.AsyncAnthropic(
                base_url=granite.url, api_key=granite.key, max_retries=0, default_headers=older
            )
            model = AnthropicModel(GRANITE, provider=AnthropicProvider(anthropic_client=client))
        else:
            client = openai_client(granite)
            model_class = OpenAIChatModel if route == "chat" else OpenAIResponsesModel
            model = model_class(GRANITE, provider=OpenAIProvider(openai_client=client))
        settings = {"max_tokens": MAX_TOKENS, "extra_body": GREEDY}
        agent = pydantic_ai.Agent(model, tools=[weather.tool], model_settings=settings)
        async with client:
            result = await agent.run(
                QUESTION,
                usage_limits=pydantic_ai.UsageLimits(request_limit=MAX_TURNS),
                event_stream_handler=ignore_events if streams else None,
            )
        return result.output

    weather.check(asyncio.run(run()))
