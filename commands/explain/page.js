"use strict";

const all = (selector) => [...document.querySelectorAll(selector)];

// Pointing at a channel lights it in the diagram, its map and that map's legend.
function linkChannels() {
  const linked = all("[data-channel]");
  document.addEventListener("pointerover", (event) => {
    const name = event.target.closest("[data-channel]")?.dataset.channel;
    for (const element of linked) element.classList.toggle("lit", element.dataset.channel === name);
  });
}

function drawTiles(canvas) {
  const [rows, columns, tokens, keys, qLen, kvLen] = canvas.dataset.shape.split(" ").map(Number);
  const names = ["empty", "partial", "full"];
  const classes = new Uint8Array(rows * columns);
  let filled = 0;
  for (const [, letter, length] of canvas.dataset.runs.matchAll(/(\D)(\d+)/g)) {
    classes.fill("epf".indexOf(letter), filled, (filled += Number(length)));
  }

  function paint() {
    const shown = canvas.clientWidth;
    canvas.style.height = `${Math.max(32, Math.min(shown, (shown * qLen) / kvLen))}px`;
    const width = (canvas.width = Math.round(shown * devicePixelRatio));
    const height = (canvas.height = Math.round(canvas.clientHeight * devicePixelRatio));
    const context = canvas.getContext("2d");
    const style = getComputedStyle(canvas);
    const gap = Math.min(width / columns, height / rows) >= 5 ? 1 : 0;
    const x = (column) => Math.floor((column * width) / columns);
    const y = (row) => Math.floor((row * height) / rows);
    // Where several tiles share a pixel, a partial one must not vanish, so those are painted last.
    for (const kind of [0, 2, 1]) {
      context.fillStyle = style.getPropertyValue(`--${names[kind]}`);
      for (let row = 0; row < rows; row++) {
        for (let first = 0, end; first < columns; first = end) {
          const at = row * columns;
          for (end = first + 1; !gap && end < columns && classes[at + end] === classes[at + first]; ) end++;
          if (classes[at + first] !== kind) continue;
          const size = [x(end) - x(first), y(row + 1) - y(row)].map((pixels) => Math.max(1, pixels - gap));
          context.fillRect(x(first), y(row), ...size);
        }
      }
    }
  }

  const readout = document.getElementById("tile-under-pointer");
  const range = (index, size, length) => `${index * size}–${Math.min((index + 1) * size, length) - 1}`;
  const cell = (share, count) => Math.max(0, Math.min(count - 1, Math.floor(share * count)));
  canvas.addEventListener("pointermove", (event) => {
    const row = cell(event.offsetY / canvas.clientHeight, rows);
    const column = cell(event.offsetX / canvas.clientWidth, columns);
    const name = names[classes[row * columns + column]];
    readout.textContent = `${name}\nqueries ${range(row, tokens, qLen)}\nkeys ${range(column, keys, kvLen)}`;
  });
  canvas.addEventListener("pointerleave", () => (readout.textContent = ""));
  addEventListener("resize", paint);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", paint);
  paint();
}

// A listing is coloured when it is first shown. The longest are only tinted, which is much quicker.
function colour(listing) {
  const made = new Set(listing.dataset.new.split(" "));
  const lines = listing.textContent.trimEnd().split("\n");
  const tokens = /("\w+\.[\w.]+"(?=\()|(?<![\w#!.])[a-z]+\.[\w.]+(?= (?!= )|$))|([%^][\w#]+)|("[^"]*")/;
  const kinds = [null, "op", "value", "text"];
  const rows = document.createDocumentFragment();
  lines.forEach((line, number) => {
    const row = rows.appendChild(document.createElement("div"));
    row.classList.toggle("new", made.has(String(number)));
    (lines.length > 4000 ? [line] : line.split(tokens)).forEach((piece, index) => {
      const kind = kinds[index % kinds.length];
      if (!piece) return;
      row.append(kind ? Object.assign(document.createElement("span"), { className: kind, textContent: piece }) : piece);
    });
  });
  listing.replaceChildren(rows);
  delete listing.dataset.new;
  listing.scrollTop = (listing.querySelector(".new")?.offsetTop ?? 0) - 60;
}

function choosePasses() {
  const buttons = all(".passes button");
  const listings = all(".listing");
  function show(chosen) {
    buttons.forEach((button, index) => button.setAttribute("aria-pressed", index === chosen));
    listings.forEach((listing, index) => (listing.hidden = index !== chosen));
    const listing = listings[chosen].querySelector("pre");
    if ("new" in listing.dataset) colour(listing);
  }
  buttons.forEach((button, index) => {
    button.addEventListener("click", () => show(index));
    button.addEventListener("keydown", (event) => {
      const next = index + ({ ArrowUp: -1, ArrowLeft: -1, ArrowDown: 1, ArrowRight: 1 }[event.key] ?? NaN);
      if (!buttons[next]) return;
      event.preventDefault();
      buttons[next].focus();
      show(next);
    });
  });
  show(0);
}

linkChannels();
all("#tiles").forEach(drawTiles);
choosePasses();
