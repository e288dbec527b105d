"""Multi-turn work with a tool, done by each official client as its own manual shows."""

import json
from dataclasses import dataclass, field
from functools import partial

QUESTIONS = ("Is it warm in Santa Fe?", "And is it still?")
_SYSTEM = "You tell people about the weather, and look it up first."
_ABOUT = "Looks up the weather."
_SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
_LIMIT = 100


@dataclass
class Work:
    """What a client did. Its model should call the tool once for each question, and then answer."""

    model: str
    stream: bool
    cities: list = field(default_factory=list)
    answers: list = field(default_factory=list)
    prompt_tokens: list = field(default_factory=list)

    def weather(self, city):
        self.cities.append(city)
        return f"Report {len(self.cities)}: it is warm."

    def check(self):
        assert self.cities == ["Santa Fe"] * len(QUESTIONS)
        # Each request has had all of the history.
        assert len(self.prompt_tokens) == 2 * len(QUESTIONS)
        assert self.prompt_tokens == sorted(set(self.prompt_tokens))


async def _chat(clients, work):
    api, messages = clients.openai.chat.completions, [{"role": "system", "content": _SYSTEM}]
    tools = [
        {"type": "function", "function": {"name": "weather", "description": _ABOUT, "parameters": _SCHEMA}}
    ]
    request = {"model": work.model, "messages": messages, "tools": tools, "max_tokens": _LIMIT}
    for question in QUESTIONS:
        added = [{"role": "user", "content": question}]
        while added:
            messages += added
            if work.stream:
                async with api.stream(**request, stream_options={"include_usage": True}) as events:
                    completion = await events.get_final_completion()
            else:
                completion = await api.create(**request)
            work.prompt_tokens.append(completion.usage.prompt_tokens)
            messages.append(message := completion.choices[0].message)
            added = [
                {
                    "role": "tool",
                    "tool_call_id": call.id,
                    "content": work.weather(**json.loads(call.function.arguments)),
                }
                for call in message.tool_calls or ()
            ]
        work.answers.append(message.content)


async def _responses(clients, work):
    api, tools = (
        clients.openai.responses,
        [{"type": "function", "name": "weather", "description": _ABOUT, "parameters": _SCHEMA}],
    )
    request = {"model": work.model, "instructions": _SYSTEM, "tools": tools, "max_output_tokens": _LIMIT}
    for added in QUESTIONS:
        while added:
            if work.stream:
                async with api.stream(**request, input=added) as events:
                    response = await events.get_final_response()
            else:
                response = await api.create(**request, input=added)
            work.prompt_tokens.append(response.usage.input_tokens)
            request["previous_response_id"] = response.id
            added = [
                {
                    "type": "function_call_output",
                    "call_id": call.call_id,
                    "output": work.weather(**json.loads(call.arguments)),
                }
                for call in response.output
                if call.type == "function_call"
            ]
        work.answers.append((await api.retrieve(response.id)).output_text)


async def _messages(clients, work):
    api, messages = clients.anthropic.messages, []
    tools = [{"name": "weather", "description": _ABOUT, "input_schema": _SCHEMA}]
    request = {
        "model": work.model,
        "system": _SYSTEM,
        "messages": messages,
        "tools": tools,
        "max_tokens": _LIMIT,
    }
    for added in QUESTIONS:
        while added:
            messages.append({"role": "user", "content": added})
            if work.stream:
                async with api.stream(**request) as events:
                    message = await events.get_final_message()
            else:
                message = await api.create(**request)
            usage = message.usage
            cached = (usage.cache_read_input_tokens or 0) + (usage.cache_creation_input_tokens or 0)
            work.prompt_tokens.append(usage.input_tokens + cached)
            messages.append({"role": "assistant", "content": message.content})
            added = [
                {"type": "tool_result", "tool_use_id": block.id, "content": work.weather(**block.input)}
                for block in message.content
                if block.type == "tool_use"
            ]
        work.answers.append("".join(block.text for block in message.content if block.type == "text"))


async def _agent(clients, work, uses_chat=False, is_chained=False):
    import agents  # It takes seconds, which most test runs need not spend.

    @agents.function_tool(description_override=_ABOUT)
    def weather(city: str) -> str:
        return work.weather(city)

    agents.set_tracing_disabled(True)  # It would send its traces to OpenAI.
    provider = agents.OpenAIProvider(openai_client=clients.openai, use_responses=not uses_chat)
    settings = agents.ModelSettings(max_tokens=_LIMIT, include_usage=True)
    agent = agents.Agent(
        "forecaster", instructions=_SYSTEM, tools=[weather], model=work.model, model_settings=settings
    )
    options, history = (
        {"run_config": agents.RunConfig(model_provider=provider), "auto_previous_response_id": is_chained},
        [],
    )
    for question in QUESTIONS:
        given = [*history, {"role": "user", "content": question}]
        if work.stream:
            result = agents.Runner.run_streamed(agent, given, **options)
            async for _ in result.stream_events():
                pass
        else:
            result = await agents.Runner.run(agent, given, **options)
        if is_chained:
            options["previous_response_id"] = result.last_response_id
        else:
            history = result.to_input_list()
        work.prompt_tokens += [each.usage.input_tokens for each in result.raw_responses]
        work.answers.append(result.final_output)


WAYS = {
    "chat": _chat,
    "responses": _responses,
    "messages": _messages,
    "agent": _agent,
    "agent with previous_response_id": partial(_agent, is_chained=True),
    "agent on chat": partial(_agent, uses_chat=True),
}
