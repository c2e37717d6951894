// Starts the web page, which speaks text through the HTTP API and saves uploaded or recorded voices.

import { $, showFailure } from "./dom.js";
import { loadModel } from "./model.js";
import "./save.js";
import "./speak.js";
import { loadVoices } from "./voices.js";

$("unlock").onsubmit = (event) => {
  event.preventDefault();
  // The model is already loaded if the server's keys changed while the page was open, so the voices test the new key.
  loadModel().then(() => loadVoices()).catch(showFailure);
};

$("start").onclick = () => {
  $("add").scrollIntoView();
  $("record").focus();
};

loadModel().catch(showFailure);
