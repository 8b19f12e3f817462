// The message box and its attachments. Each conversation has a draft of its own, which is stored.

import { $, button, complain, element } from "./dom.js";
import { loadAttachments, loadTyped, saveAttachments, saveTyped } from "./store.js";

const MAX_FILE_MIB = 1;
const MAX_FILES = 10;

const box = $("message");
let draft = null; // a conversation's id, or "new"
let files = [];
let filesOwner = null; // the draft that `files` belong to, which lags behind `draft` while its files load
let refusedFiles = 0;

// Reading a file and using the storage take time. So that no change to the attachments undoes
// another, they run one at a time in the order asked, after the first draft's files have loaded.
let startQueue;
let queue = new Promise((resolve) => (startQueue = resolve));

function inTurn(change) {
  const done = queue.then(change);
  queue = done.catch(() => {}); // the caller sees the error, and later changes still run
  return done;
}

const textKey = (name) => `${name}.draft`;
const keepText = () => draft && saveTyped(textKey(draft), box.value || null);

export function openDraft(name) {
  if (name === draft) return;
  const first = draft === null;
  const typedWhileLoading = first ? box.value : "";
  draft = name;
  box.value = (loadTyped(textKey(name)) ?? "") + typedWhileLoading;
  keepText();
  const loadFiles = async () => showFiles((await loadAttachments(name)) ?? [], name);
  if (first) startQueue(loadFiles());
  else inTurn(loadFiles);
}

/** Waits until every file is in the draft. False if one was refused meanwhile. */
export async function filesArrived() {
  const refused = refusedFiles;
  for (let last = null; last !== queue; ) await (last = queue);
  return refusedFiles === refused;
}

export const hasDraft = () => Boolean(box.value.trim() || files.length);

/**
 * Empties the box, which becomes the draft `next`. The stored copy goes once `send` has resolved.
 * Call it straight after `filesArrived`.
 */
export function takeDraft(next, send) {
  const [taken, name] = [{ text: box.value, files }, draft];
  [draft, box.value] = [next, ""];
  showFiles([], next);
  return inTurn(async () => {
    const sent = await send(taken);
    saveTyped(textKey(name), null);
    keepText();
    saveAttachments(name, []);
    return sent;
  });
}

/** Puts a message that could not be sent into the draft `to`, before anything typed since in `from`. */
export function returnToDraft(message, from, to) {
  const names = [...new Set([from, to])];
  const texts = [message.content.text, ...names.map((name) => loadTyped(textKey(name)))];
  saveTyped(textKey(to), texts.filter(Boolean).join("\n\n"));
  if (names.includes(draft)) [draft, box.value] = [to, loadTyped(textKey(to)) ?? ""];
  return inTurn(async () => {
    const since = await Promise.all(names.map((name) => (name === filesOwner ? files : loadAttachments(name))));
    const all = [...message.files, ...since.flatMap((each) => each ?? [])];
    if (names.includes(filesOwner)) showFiles(all, to);
    await saveAttachments(to, all);
  });
}

function showFiles(shown, owner) {
  [files, filesOwner] = [shown, owner];
  const chip = (file) => {
    const remove = () => inTurn(() => setFiles(files.filter((other) => other !== file)));
    return element("li", [element("span", [file.name]), button("×", remove, { ariaLabel: `Remove ${file.name}` })]);
  };
  $("files").replaceChildren(...files.map(chip));
}

function setFiles(changed) {
  showFiles(changed, filesOwner);
  saveAttachments(filesOwner, files);
  box.focus();
}

function attach(list) {
  const chosen = [...list]; // the browser empties the list once the event is over
  inTurn(async () => {
    const problems = [];
    for (const file of chosen) {
      try {
        const text = await readText(file);
        setFiles([...files, { name: file.name, text }]);
      } catch (error) {
        problems.push(`${file.name} ${error.message}`);
      }
    }
    refusedFiles += problems.length;
    complain(problems.join("\n"));
  });
}

async function readText(file) {
  if (files.length >= MAX_FILES) throw new Error(`is over the limit of ${MAX_FILES} files a message.`);
  if (file.size > MAX_FILE_MIB * 2 ** 20) {
    throw new Error(`is over the limit of ${MAX_FILE_MIB} MiB. Attach only the part that matters.`);
  }
  const reader = new FileReader(); // it reads UTF-8, or the UTF-16 that a byte order mark names
  await new Promise((onloadend) => Object.assign(reader, { onloadend }).readAsText(file));
  if (reader.error) throw new Error("could not be read. Attach a file, not a folder.");
  if (/[\0\ufffd]/.test(reader.result)) throw new Error("is not UTF-8 text. If it is text, save it as UTF-8.");
  return reader.result.replace(/\r\n?/g, "\n");
}

box.oninput = keepText;

box.onkeydown = (event) => {
  // A phone's keyboard has no Shift+Enter, so there Enter starts a new line.
  const newLine = event.shiftKey || event.isComposing || matchMedia("(pointer: coarse)").matches;
  if (event.key !== "Enter" || (newLine && !event.ctrlKey && !event.metaKey)) return;
  event.preventDefault();
  $("compose").requestSubmit();
};

box.onpaste = ({ clipboardData }) => {
  if (clipboardData.files.length && !clipboardData.getData("text")) attach(clipboardData.files);
};

$("attach").onclick = () => $("chooser").click();

$("chooser").onchange = ({ target }) => {
  attach(target.files);
  target.value = ""; // so that the same file can be chosen again
};

document.ondragover = document.ondrop = (event) => {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  if (event.type === "drop") attach(event.dataTransfer.files);
};
