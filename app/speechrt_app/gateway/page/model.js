// Loads what the served model can do, and fits the page to it.

import { getCapabilities } from "./api.js";
import { $ } from "./dom.js";
import { showTextLength } from "./text.js";
import { loadVoices } from "./voices.js";

let loading = null;

// Resolves to the model's capabilities. A load that failed, for want of a key or a server, is tried again by the next call.
export function loadModel() {
  loading ??= load().catch((failure) => {
    loading = null;
    throw failure;
  });
  return loading;
}

async function load() {
  const model = await getCapabilities();
  $("model").textContent = `Model: ${model.model}`;
  $("instructions-field").hidden = !model.takes_instructions;
  $("add").hidden = $("welcome-clone").hidden = !model.clones;
  $("welcome-import").hidden = model.clones;
  $("vocabulary").hidden = !model.vocabulary;
  $("vocabulary-title").textContent = `This model knows only ${model.vocabulary?.length} words`;
  $("words").textContent = model.vocabulary?.toSorted().join(", ");
  showTextLength(model.max_characters);
  await loadVoices();
  return model;
}
