// What the browser keeps. docs/page.md describes the format.
//
// Conversations are in IndexedDB, which has room for them. Each message is a record of its own,
// so two tabs never overwrite each other's. What is being typed is in localStorage, whose writes
// finish before a reload can start.

import { complain } from "./dom.js";

const FORMAT = 1;
const TYPED_PREFIX = `shoal.${FORMAT}.`;

const otherTabs = new BroadcastChannel("shoal");

const database = new Promise((resolve, reject) => {
  const opening = indexedDB.open("shoal", FORMAT);
  opening.onupgradeneeded = ({ target: { result } }) => {
    result.createObjectStore("chats", { keyPath: "id" });
    result.createObjectStore("messages", { keyPath: "id" }).createIndex("chat", "chat");
    result.createObjectStore("attachments"); // of messages that are not sent yet
  };
  opening.onsuccess = ({ target: { result } }) => {
    result.onversionchange = () => result.close();
    resolve(result);
  };
  opening.onerror = () => reject(opening.error);
});

function cannotStore(error) {
  const cause =
    error?.name === "VersionError"
      ? "A later version of shoal stored this browser's chats, and they are left as they are. Upgrade shoal to open them."
      : "The browser's storage is full or switched off. Delete old chats, or allow this site to store data.";
  complain(`${cause} Until then nothing new is saved, so export what you want to keep.`);
}

/** Runs `work` on the stores in one transaction, and gives the result of the request it returns. */
async function transact(mode, work) {
  try {
    const names = ["chats", "messages", "attachments"];
    const transaction = (await database).transaction(names, mode);
    const request = work(Object.fromEntries(names.map((name) => [name, transaction.objectStore(name)])));
    await new Promise((resolve, reject) => {
      transaction.oncomplete = resolve;
      transaction.onabort = () => reject(transaction.error);
    });
    return request?.result;
  } catch (error) {
    cannotStore(error);
  }
}

export const loadChats = () => transact("readonly", ({ chats }) => chats.getAll());

export const loadMessages = (chat) =>
  transact("readonly", ({ messages }) => messages.index("chat").getAll(chat));

export async function saveChat(chat, changed = [], removed = []) {
  await transact("readwrite", ({ chats, messages }) => {
    chats.put(chat);
    for (const message of changed) messages.put(message);
    for (const message of removed) messages.delete(message.id);
    chats.transaction.commit(); // at once, in case the page is closing
  });
  otherTabs.postMessage(chat.id);
}

export async function deleteChat(id) {
  await transact("readwrite", ({ chats, messages, attachments }) => {
    chats.delete(id);
    attachments.delete(id);
    messages.index("chat").getAllKeys(id).onsuccess = ({ target: { result } }) => {
      for (const key of result) messages.delete(key);
    };
  });
  for (const key of Object.keys(localStorage)) {
    if (key.startsWith(`${TYPED_PREFIX}${id}.`)) localStorage.removeItem(key);
  }
  otherTabs.postMessage(id);
}

export function onChangeInOtherTab(listener) {
  otherTabs.onmessage = ({ data: chat }) => listener(chat);
}

export const loadAttachments = (draft) =>
  transact("readonly", ({ attachments }) => attachments.get(draft));

export const saveAttachments = (draft, files) =>
  transact("readwrite", ({ attachments }) => {
    if (files.length) attachments.put(files, draft);
    else attachments.delete(draft);
    attachments.transaction.commit(); // at once, in case the page is closing
  });

/** Null if nothing is kept under `key`. */
export const loadTyped = (key) => localStorage.getItem(TYPED_PREFIX + key);

/** Null forgets it. */
export function saveTyped(key, text) {
  try {
    if (text === null) localStorage.removeItem(TYPED_PREFIX + key);
    else localStorage.setItem(TYPED_PREFIX + key, text);
  } catch (error) {
    cannotStore(error);
  }
}

/** Fills a field with what was last typed in it, and keeps every change. */
export function keepTyped(field, key) {
  const kept = loadTyped(key);
  const checkbox = field.type === "checkbox";
  if (kept !== null && checkbox) field.checked = kept === "true";
  else if (kept !== null) field.value = kept;
  field.addEventListener("input", () => saveTyped(key, checkbox ? `${field.checked}` : field.value));
  return field;
}
