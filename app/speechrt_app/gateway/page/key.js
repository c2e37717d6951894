// The API key, which is asked for when the server wants one, and kept for the life of the tab.

import { $, report } from "./dom.js";

const STORED_AS = "speechrt-api-key";

export const currentKey = () => $("key").value.trim();

export function askForKey(message) {
  $("unlock").hidden = false;
  report("key-status", currentKey() ? message : "", true);
  $("key").focus();
}

// Keeps a key that the server has accepted, and clears the error that asked for it.
export function keepKey(key) {
  if ($("unlock").hidden) return;
  if ($("unlock").contains(document.activeElement)) $("text").focus();
  $("unlock").hidden = true;
  if ($("status").classList.contains("error")) report("status", "");
  withStorage((storage) => storage.setItem(STORED_AS, key));
}

function withStorage(action) {
  try {
    return action(sessionStorage);
  } catch {
    // A browser that blocks storage keeps the key only until the page is reloaded.
    return null;
  }
}

$("key").value = withStorage((storage) => storage.getItem(STORED_AS)) ?? "";
