// The conversation. It uses the public API only: /v1/chat/completions and /status.

import { showContext, showServer, showSpeed } from "./gauges.js";
import { Tinted, element, markdown } from "./markdown.js";

const STATUS_INTERVAL_MS = 1000;
const DRAW_INTERVAL_MS = 50;

const $ = (id) => document.getElementById(id);

let messages = [];
let status = null;
let latest = null; // the Turn that the gauges describe

async function call(path, options = {}) {
  const key = sessionStorage.getItem("key");
  const headers = key ? { authorization: `Bearer ${key}` } : {};
  const response = await fetch(path, { ...options, headers });
  $("unlock").hidden = response.status !== 401;
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (let read; !(read = await reader.read()).done; ) {
    const frames = (pending + read.value).split("\n\n");
    pending = frames.pop();
    for (const frame of frames) {
      if (frame === "data: [DONE]") return;
      const chunk = JSON.parse(frame.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("The connection was lost.");
}

/** One reply, and the part of the page that shows it. */
class Turn {
  reasoning = new Tinted();
  content = new Tinted();
  stats = null;
  running = null; // the request's id
  controller = new AbortController();
  #thought = element("div");
  #fold = element("details", [element("summary", ["Thinking"]), this.#thought], { hidden: true });
  #answer = element("div", [], { className: "answer" });
  #note = element("p", [], { className: "note", hidden: true });
  #timer = null;
  #drawMs = 0;
  node = element("article", [this.#fold, this.#answer, this.#note], { ariaBusy: "true" });

  async run() {
    const body = JSON.stringify({
      messages,
      stream: true,
      stream_options: { include_rounds: true },
      chat_template_kwargs: { enable_thinking: $("think").checked },
    });
    const options = { method: "POST", body, signal: this.controller.signal };
    try {
      const response = await call("v1/chat/completions", options);
      for await (const chunk of chunks(response)) this.#take(chunk);
    } catch (error) {
      if (error.name !== "AbortError") this.#say(error.message);
    }
    this.running = null;
    this.#draw();
    this.node.ariaBusy = "false";
  }

  #take({ id, choices: [{ delta, finish_reason }], drafted, stats }) {
    this.running = id;
    this.stats = stats ?? this.stats;
    this.reasoning.append(delta.reasoning_content ?? "", drafted);
    this.content.append(delta.content ?? "", drafted);
    if (finish_reason === "length") this.#say("The context is full. Start a new chat.");
    // A long reply takes longer to draw, and must leave the browser time for its user.
    this.#timer ??= setTimeout(() => this.#draw(), Math.max(DRAW_INTERVAL_MS, 4 * this.#drawMs));
  }

  #say(text) {
    Object.assign(this.#note, { textContent: text, hidden: false });
  }

  #draw() {
    clearTimeout(this.#timer);
    this.#timer = null;
    const [log, began] = [$("log"), performance.now()];
    const following = log.scrollHeight - log.scrollTop - log.clientHeight < 60;
    if (!this.#answer.hasChildNodes()) {
      this.#fold.hidden = !this.reasoning.text;
      this.#fold.open = !this.content.text;
      this.#thought.replaceChildren(...markdown(this.reasoning));
    }
    this.#answer.replaceChildren(...markdown(this.content));
    if (following) log.scrollTop = log.scrollHeight;
    showGauges();
    this.#drawMs = performance.now() - began;
  }
}

function showGauges() {
  showSpeed(latest?.stats);
  if (status) showContext(status, latest?.stats, latest?.running);
}

async function refresh() {
  try {
    status = await (await call("status")).json();
    showServer(status);
    showGauges();
  } catch (error) {
    $("model").textContent = error instanceof TypeError ? "The server is not answering." : "";
  }
}

async function send(content) {
  const conversation = messages;
  const turn = (latest = new Turn());
  conversation.push({ role: "user", content });
  $("log").append(element("article", [content], { className: "user" }), turn.node);
  $("log").scrollTop = $("log").scrollHeight;
  $("send").textContent = "Stop";
  await turn.run();
  $("send").textContent = "Send";
  const reply = { content: turn.content.text, reasoning_content: turn.reasoning.text };
  if (reply.content || reply.reasoning_content) conversation.push({ role: "assistant", ...reply });
  else conversation.pop();
  await refresh();
}

const busy = () => latest?.node.ariaBusy === "true";

$("compose").onsubmit = (event) => {
  event.preventDefault();
  const text = $("message").value;
  if (busy()) latest.controller.abort();
  else if (text.trim()) {
    $("message").value = "";
    send(text);
  }
};

$("message").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!busy()) $("compose").requestSubmit();
};

$("unlock").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", $("key").value);
  refresh();
};

$("clear").onclick = () => {
  latest?.controller.abort();
  [messages, latest] = [[], null];
  $("log").replaceChildren($("welcome"));
  showGauges();
};

refresh();
setInterval(() => document.hidden || refresh(), STATUS_INTERVAL_MS);
