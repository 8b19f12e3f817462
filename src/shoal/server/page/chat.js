// The page: the list of conversations, the one that is open, and what each button does.

import { call, isPossibleKey } from "./api.js";
import { filesArrived, hasDraft, openDraft, returnToDraft, takeDraft } from "./composer.js";
import { Conversation, plainText } from "./conversation.js";
import { $, complain, copy, element } from "./dom.js";
import { exportJson, exportMarkdown } from "./export.js";
import { showContext, showServer, showSpeed } from "./gauges.js";
import { viewOf } from "./message.js";
import { requestOptions, systemPrompt } from "./settings.js";
import { loadChats, onChangeInOtherTab } from "./store.js";

const STATUS_INTERVAL_MS = 1000;
const DRAW_INTERVAL_MS = 80;
const FOLLOW_PIXELS = 40;

const conversations = new Map(); // by id
const busy = new Set(); // the conversations that are storing a message or streaming a reply
let current = null;
let views = new Map(); // of the open conversation, by message
let status = null;
let following = true; // whether the log keeps scrolling to its end

// Showing

function register(conversation) {
  conversation.onchange = () => (conversation === current ? show() : showList());
  conversations.set(conversation.id, conversation);
  return conversation;
}

/** The address names the open conversation, so a reload and the Back button find it. */
async function openFromAddress() {
  const id = location.hash.slice(1);
  const conversation = conversations.get(id) ?? register(new Conversation());
  if (!conversation.isNew) await conversation.load();
  if (id !== location.hash.slice(1)) return;
  [current, views, following] = [conversation, new Map(), true];
  openDraft(current.isNew ? "new" : id);
  show();
}

function show() {
  const [branch, versions, shown] = [current.branch(), current.versions(), new Map()];
  for (const message of branch) shown.set(message, views.get(message) ?? viewOf(message, actions));
  for (const [message, view] of views) if (!shown.has(message)) view.node.remove();
  if (!views.size) $("messages").replaceChildren();
  views = shown;
  for (const [message, view] of views) {
    if (!view.node.isConnected) $("messages").append(view.node);
    view.show({
      versions: versions.get(message.parent),
      isLast: message === branch.at(-1) && (message.role === "assistant" || !busy.has(current)),
      streaming: message === current.running?.reply,
      busy: busy.has(current),
      context: status?.context,
    });
  }
  history.replaceState(null, "", current.isNew ? location.pathname : `#${current.id}`);
  document.title = current.isNew ? "shoal" : `${current.record.title} – shoal`;
  if (document.activeElement !== $("title")) $("title").value = current.record.title;
  $("title").disabled = $("open-menu").disabled = current.isNew;
  $("welcome").hidden = !current.isNew;
  $("stop").hidden = !current.running;
  $("send").disabled = busy.has(current);
  showList();
  showGauges();
}

function showList() {
  const focused = $("list").contains(document.activeElement) && document.activeElement.hash;
  const listed = [...conversations.values()].filter((each) => !each.isNew);
  const links = listed
    .sort((a, b) => b.record.updated - a.record.updated)
    .map((each) =>
      element("a", [each.record.title || "Untitled"], {
        href: `#${each.id}`,
        ariaCurrent: each === current ? "page" : null,
        className: each.running ? "running" : "",
      }),
    );
  $("list").replaceChildren(...links.map((link) => element("li", [link])));
  links.find((link) => link.hash === focused)?.focus();
}

function showGauges() {
  const stats = current.branch().findLast((message) => message.stats)?.stats;
  showSpeed(stats);
  if (status) showContext(status, stats, current.running?.requestId);
}

async function refreshStatus() {
  try {
    const first = !status;
    status = await (await call("status")).json();
    $("unlock").hidden = true;
    showServer(status);
    (first ? show : showGauges)(); // whether a reply filled the context depends on its size
  } catch (error) {
    const states = { 401: "Locked", 503: "The model is loading" };
    $("model").textContent = states[error.status] ?? "The server is not answering";
    return error;
  }
}

async function loadList() {
  const records = await loadChats();
  if (!records) return;
  const stored = new Set(records.map((record) => record.id));
  for (const each of conversations.values()) {
    if (!each.isNew && !busy.has(each) && !stored.has(each.id)) conversations.delete(each.id);
  }
  for (const record of records) {
    const known = conversations.get(record.id) ?? register(new Conversation(record));
    if (!busy.has(known)) known.record = record;
  }
}

// Sending

/** Runs `work` on the open conversation, unless it is busy or a setting is invalid. */
async function withReply(work) {
  const conversation = current;
  const options = !busy.has(conversation) && requestOptions();
  if (!options) return;
  busy.add(conversation);
  complain("");
  following = true;
  $("message").focus({ preventScroll: true });
  try {
    await work(conversation, options);
  } catch (error) {
    complain(error.message);
  }
  busy.delete(conversation);
  conversation.onchange();
}

async function send(conversation, options) {
  const message = await takeDraft(conversation.id, ({ text, files }) =>
    conversation.add(conversation.record.leaf, { role: "user", content: plainText(text), files }),
  );
  try {
    await conversation.answer(message.id, options);
  } catch (error) {
    if (conversation.record.leaf === message.id) {
      await returnToDraft(message, conversation.id, message.parent ? conversation.id : "new");
      await conversation.withdraw(message);
    }
    throw error;
  }
}

const actions = {
  answer: (parent) => withReply((conversation, options) => conversation.answer(parent, options)),
  resume: (reply) => withReply((conversation, options) => conversation.resume(reply, options)),
  choose: (message) => current.choose(message),

  /** Resolves to true once the new version is stored, and to false if it was not taken. */
  edit: ({ parent, role, files, call }, text) =>
    new Promise((resolve) => {
      if (busy.has(current)) complain("A reply is still streaming. Stop it, or wait for it.");
      withReply(async (conversation, options) => {
        const edited = await conversation.add(parent, { role, files, call, content: plainText(text) });
        resolve(true);
        await conversation.answer(edited.id, options);
      }).then(() => resolve(false));
    }),

  sendResults: (reply, texts) =>
    withReply(async (conversation, options) => {
      let last = reply;
      for (const [i, { id, name }] of reply.calls.entries()) {
        last = await conversation.add(last.id, { role: "tool", call: { id, name }, content: plainText(texts[i]) });
      }
      await conversation.answer(last.id, options);
    }),
};

// A quick user can send before the browser's storage has opened, or while a file is being read.
$("compose").onsubmit = async (event) => {
  event.preventDefault();
  const askedIn = current; // null while the page loads
  if ((await filesArrived()) && (askedIn ?? current) === current && hasDraft()) withReply(send);
};

$("stop").onclick = () => current.running?.controller.abort();

document.onkeydown = ({ key, isComposing }) => {
  const closesSomething = isComposing || document.querySelector("dialog[open], :popover-open");
  if (key === "Escape" && !closesSomething) current?.running?.controller.abort();
};

// Everything else

$("unlock").onsubmit = async (event) => {
  event.preventDefault();
  const key = $("key").value.trim();
  if (!isPossibleKey(key)) {
    complain("A key has only ASCII letters, digits and signs, and no spaces. Check it, and enter it again.");
    return;
  }
  sessionStorage.setItem("key", key);
  const error = await refreshStatus();
  const wrong = "That key is wrong. Enter the one that shoal serve was given as --api-key.";
  complain(error?.status === 401 ? wrong : error?.message);
  if (!error) $("message").focus();
};

$("dismiss").onclick = () => complain("");

$("messages").onclick = ({ target }) => {
  if (!target.matches("figure .copy")) return;
  copy(target.closest("figure").querySelector("code").textContent.replace(/\n$/, ""), target);
};

$("title").oninput = ({ target }) => current.rename(target.value);
$("title").onkeydown = (event) => {
  if (event.key !== "Enter" || event.isComposing) return;
  event.preventDefault();
  $("message").focus();
};

$("menu").onclick = () => $("menu").hidePopover();
$("rename").onclick = () => setTimeout(() => $("title").select()); // after the menu gives focus back
$("export-markdown").onclick = () => exportMarkdown(current, systemPrompt());
$("export-json").onclick = () => exportJson(current, systemPrompt());
$("delete").onclick = async () => {
  if (!confirm(`Delete “${current.record.title}”? This cannot be undone.`)) return;
  conversations.delete(current.id);
  await current.delete();
  location.hash = "";
};

$("chats").onclick = ({ target }) => {
  if (!target.closest("a")) return;
  $("chats").togglePopover(false);
  if (!matchMedia("(pointer: coarse)").matches) setTimeout(() => $("message").focus());
};

// Only scrolling up stops the following: text that arrives also moves the end away.
let lastScrollTop = 0;
$("log").onscroll = ({ target: { scrollHeight, scrollTop, clientHeight } }) => {
  if (scrollHeight - scrollTop - clientHeight < FOLLOW_PIXELS) following = true;
  else if (scrollTop < lastScrollTop) following = false;
  lastScrollTop = scrollTop;
};
// Text that moved under the pointer could be neither selected nor clicked.
$("messages").addEventListener("pointerdown", () => (following = false));
new ResizeObserver(() => following && $("log").scrollTo(0, $("log").scrollHeight)).observe($("messages"));

onChangeInOtherTab(async (id) => {
  await loadList();
  if (!current || id !== current.id || busy.has(current)) return showList();
  if (!conversations.has(id)) return openFromAddress();
  await current.load();
  show();
});

await loadList();
addEventListener("hashchange", openFromAddress);
await openFromAddress();
refreshStatus();
setInterval(() => document.hidden || refreshStatus(), STATUS_INTERVAL_MS);
setInterval(() => {
  if (!current.running || document.hidden) return;
  views.get(current.running.reply)?.draw();
  showGauges();
}, DRAW_INTERVAL_MS);
