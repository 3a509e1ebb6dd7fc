// Requests to the server's OpenAI-compatible API.

async function sendRequest(path, options = {}) {
  const key = sessionStorage.getItem("apiKey");
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(`v1/${path}`, { headers, ...options });
  if (!response.ok) {
    throw Object.assign(new Error((await response.json()).error.message), { status: response.status });
  }
  return response;
}

export async function listModels() {
  return (await (await sendRequest("models")).json()).data;
}

// Yields {text, tokens, finish}. A token is {text, logProb, alternatives: [[text, logProb], ...]}.
export async function* streamCompletion(body, signal) {
  const isChat = "messages" in body;
  const logProbFields = isChat ? { logprobs: true, top_logprobs: 5, truncation: "auto" } : { logprobs: 5 };
  const response = await sendRequest(isChat ? "chat/completions" : "completions", {
    method: "POST",
    body: JSON.stringify({ ...body, ...logProbFields, stream: true }),
    signal,
  });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let buffer = "";
  for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
    const events = (buffer + chunk.value).split("\n\n");
    buffer = events.pop();
    for (const data of events.map((event) => event.slice("data: ".length))) {
      if (data === "[DONE]") continue;
      const { error, choices } = JSON.parse(data);
      if (error) throw new Error(error.message);
      const [{ text, delta, logprobs, finish_reason: finish }] = choices;
      yield { text: text ?? delta.content, tokens: parseLogProbs(logprobs), finish };
    }
  }
}

function parseLogProbs(logprobs) {
  return (
    logprobs.content?.map((entry) => ({
      text: entry.token,
      logProb: entry.logprob,
      alternatives: entry.top_logprobs.map((each) => [each.token, each.logprob]),
    })) ??
    logprobs.tokens.map((text, index) => ({
      text,
      logProb: logprobs.token_logprobs[index],
      alternatives: Object.entries(logprobs.top_logprobs[index]).sort((a, b) => b[1] - a[1]),
    }))
  );
}
