"""An agent for the toy task, over the real `openai` client."""

from openai import BadRequestError, OpenAI


def run_agent(base_url, api_key, row):
    """Call the model until a limit. The second call extends the first, and the third has a rewritten history."""
    client = OpenAI(base_url=base_url, api_key=api_key)
    messages = [{"role": "user", "content": row["prompt"]}]
    replies = []
    try:
        while True:
            replies.append(client.chat.completions.create(model="toy", messages=messages, temperature=0).choices[0])
            history = [*messages, replies[0].message] if len(replies) == 1 else []
            messages = [*history, {"role": "user", "content": "k l"}]
    except BadRequestError:
        return {"reward": sum(reply.message.content.split().count("a") for reply in replies), "calls": len(replies)}
