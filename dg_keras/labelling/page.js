// The page for marking. page.py describes the job that it is given, and the CSV that it saves.
//
// A mark is [class], [class, x, y] or [class, x1, y1, x2, y2], in the upright photo's pixels.
// A photo's work is {marks, done}. It is replaced and never changed, so that undoing is a swap.

const { document, history, matchMedia, Option, ResizeObserver } = globalThis; // For the linter.
const { cancelAnimationFrame, requestAnimationFrame } = globalThis;
const $ = (id) => document.getElementById(id);
const { id, kind, classes, csvName, photos } = JSON.parse($("job").textContent);
const [stage, picture, overlay] = [$("stage"), $("picture"), $("overlay")];
const KEYS = "1234567890abcdefghijklmnopqrstuvwxyz";
const COLOURS = ["#ff4f9a", "#2ee6ff", "#ffe119", "#7dff5c", "#ff9433", "#c49bff", "#ffffff"];
const SLIP = kind === "boxes" ? 5 : 10; // How far a pointer may move, in what is still a click.
const CORNERS = ["xmin", "ymin", "xmax", "ymax"];

const sharedFolder = photos.reduce((folder, { name }) => {
  while (!name.startsWith(folder)) folder = folder.replace(/[^/]*\/$/, "");
  return folder;
}, photos[0].name.replace(/[^/]*$/, ""));
const view = { x: 0, y: 0, zoom: 1 };
const [undos, redos] = [[], []];
let photo = photos[0];
let chosenClass = classes[0];
let isShown = false;
let dragsBox = kind === "boxes" || (kind === "points" && !matchMedia("(pointer: coarse)").matches);
let draft = null; // The corners of the box that is being dragged.

const isBox = (mark) => mark.length === 5;
const centreOf = ([, x1, y1, x2 = x1, y2 = y1]) => [(x1 + x2) / 2, (y1 + y2) / 2];
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

function colourOf(name) {
  const at = classes.indexOf(name);
  return COLOURS[at] ?? `hsl(${at * 137.5} 90% 70%)`;
}

function say(...sentences) {
  $("message").textContent = sentences.filter(Boolean).join(" ");
}

// Work, and keeping it in IndexedDB: a hundred crowded photos would fill localStorage

const otherTabs = new BroadcastChannel(`dg_keras/${id}`);
const storageKey = (one) => `${id}/${one.key}`;
const isTouched = (one) => one.work.done || one.work.marks !== one.start;
let database = null;

const resultOf = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = request.oncomplete = () => resolve(request.result);
    request.onerror = request.onabort = () => reject(request.error);
  });

async function restore(some) {
  try {
    if (!database) {
      const opening = globalThis.indexedDB.open("dg_keras");
      opening.onupgradeneeded = () => opening.result.createObjectStore("work");
      database = await resultOf(opening);
    }
    const store = database.transaction("work").objectStore("work");
    const kept = await Promise.all(some.map((one) => resultOf(store.get(storageKey(one)))));
    for (const [at, one] of some.entries()) setWork(one, kept[at] ?? firstWork(one));
  } catch {
    $("unkept").hidden = false;
  }
}

async function keep(some) {
  try {
    const transaction = database.transaction("work", "readwrite");
    const store = transaction.objectStore("work");
    for (const one of some) {
      if (isTouched(one)) store.put(one.work, storageKey(one));
      else store.delete(storageKey(one));
    }
    transaction.commit(); // At once, so that it holds if the page is closed next.
    await resultOf(transaction);
    otherTabs.postMessage(some.map(storageKey));
  } catch {
    $("unkept").hidden = false;
  }
}

const firstWork = (one) => ({ marks: one.start, done: false });

function setWork(one, work) {
  one.work = work;
  for (const [name] of work.marks) if (!classes.includes(name)) classes.push(name);
  const answer = kind === "labels" ? work.marks[0]?.[0] : work.marks.length;
  const state = work.done ? ` ✓ ${answer}` : isTouched(one) ? " (not done)" : "";
  one.option.textContent = `${one.option.value}. ${one.name.slice(sharedFolder.length)}${state}`;
}

/** Give photos new work, from pairs of [photo, work], and return the pairs that undo it. */
function swap(pairs) {
  const before = pairs.map(([one]) => [one, one.work]);
  for (const [one, work] of pairs) setWork(one, work);
  keep(pairs.map(([one]) => one));
  say();
  refresh();
  return before;
}

function change(pairs) {
  undos.push(swap(pairs));
  redos.length = 0;
  $("undo").disabled = false;
}

function travel(from, to) {
  const pairs = from.pop();
  if (!pairs) return;
  to.push(swap(pairs));
  show(pairs[0][0]);
}

function setMarks(marks) {
  change([[photo, { marks, done: photo.work.done && marks.length > 0 }]]);
}

function finish(marks) {
  if (!isShown) return;
  change([[photo, { marks, done: true }]]);
  const at = photos.indexOf(photo);
  const next = [...photos.slice(at), ...photos].find((one) => !one.work.done);
  if (next) show(next);
  else say("Every photo is done. Press Save.");
}

function accept() {
  if (photo.work.done || photo.work.marks.length) finish(photo.work.marks);
  else if (kind === "labels") say("Choose a class first.");
  else say("This photo has no marks. If there is nothing to mark, press Empty.");
}

function markEmpty() {
  const count = isTouched(photo) ? photo.work.marks.length : 0;
  if (!count || confirm(`Remove this photo's ${counted(count, "mark")}?`)) finish([]);
}

function choose(name) {
  chosenClass = name;
  if (kind === "labels") finish([[name]]);
  else refresh();
}

// Showing

function show(next) {
  if (!next) return;
  if (next !== photo || !picture.src) {
    [photo, isShown, draft, gesture] = [next, false, null, null];
    history.replaceState(null, "", `#${photo.option.value}`);
    say();
    load([...photo.addresses]);
    fit();
  }
  refresh();
}

function load(addresses) {
  picture.hidden = true;
  picture.onload = () => {
    isShown = `${[picture.naturalWidth, picture.naturalHeight]}` === `${photo.size}`;
    picture.hidden = !isShown;
    if (!isShown) say(`${photo.name} has changed since this page was made. Make the page again.`);
    redraw();
  };
  picture.onerror = () => {
    if (addresses.length) load(addresses);
    else say(`Cannot show ${photo.path}. If it has moved, make this page again.`);
  };
  picture.src = addresses.shift();
}

function refresh() {
  const { marks, done } = photo.work;
  const total = photos.filter((one) => one.work.done).length;
  $("progress").textContent = `${total} of ${photos.length} done`;
  $("photos").value = photo.option.value;
  $("undo").disabled = !undos.length;
  $("done").textContent = done ? "Done ✓" : "Done";
  document.body.classList.toggle("done", done);
  $("box").setAttribute("aria-pressed", dragsBox);
  for (const [at, name] of classes.entries()) {
    const button = $("classes").children[at] ?? addClassButton(name, at);
    const count = marks.filter((mark) => mark[0] === name).length;
    button.lastChild.textContent = kind === "labels" ? name : `${name}: ${count}`;
    button.setAttribute("aria-pressed", kind === "labels" ? count > 0 : name === chosenClass);
  }
  redraw();
}

function addClassButton(name, at) {
  const [button, key] = [document.createElement("button"), document.createElement("kbd")];
  key.textContent = KEYS[at] ?? "";
  key.style.background = colourOf(name);
  button.append(key, "");
  button.onclick = () => choose(name);
  return $("classes").appendChild(button);
}

const fittingZoom = () =>
  Math.min(stage.clientWidth / photo.size[0], stage.clientHeight / photo.size[1]);

function fit() {
  moveView(0, [0, 0], [0, 0]);
}

/** Zoom by a factor, and bring the place that was at `from` on the screen to `to`. */
function moveView(factor, from, to = from) {
  const least = Math.max(fittingZoom(), 1e-6);
  const zoom = clamp(view.zoom * factor, least, Math.max(16, 4 * least));
  const room = [stage.clientWidth, stage.clientHeight];
  [view.x, view.y] = [view.x, view.y].map((start, axis) => {
    const spare = room[axis] - photo.size[axis] * zoom;
    const wanted = to[axis] - ((from[axis] - start) * zoom) / view.zoom;
    const slack = Math.min(room[axis] / 3, photo.size[axis] * (zoom - least)); // To reach an edge.
    const [low, high] = spare > 0 ? [spare / 2, spare / 2] : [spare, 0];
    return clamp(wanted, low - slack, high + slack);
  });
  view.zoom = zoom;
  picture.style.transform = `translate(${view.x}px, ${view.y}px) scale(${zoom})`;
  redraw();
}

const zoomBy = (factor) => moveView(factor, [stage.clientWidth / 2, stage.clientHeight / 2]);
const onScreen = (x, y) => [view.x + x * view.zoom, view.y + y * view.zoom];
const inPhoto = ([x, y]) => [(x - view.x) / view.zoom, (y - view.y) / view.zoom];
const withinPhoto = (place) =>
  place.map((value, axis) => Math.round(10 * clamp(value, 0, photo.size[axis])) / 10);

/** Crowded dots are drawn smaller, so that they do not hide what they mark. */
function dotRadius() {
  const spacing = Math.sqrt((photo.size[0] * photo.size[1]) / photo.work.marks.length);
  return clamp((spacing * view.zoom) / 6, 2, 6);
}

let frameRequest = 0;
function redraw() {
  cancelAnimationFrame(frameRequest);
  frameRequest = requestAnimationFrame(draw);
}

function draw() {
  const [width, height] = [stage.clientWidth, stage.clientHeight];
  const density = globalThis.devicePixelRatio;
  [overlay.width, overlay.height] = [width * density, height * density];
  if (!isShown || kind === "labels") return;
  const [pen, radius] = [overlay.getContext("2d"), dotRadius()];
  pen.scale(density, density);
  const outline = ([x1, y1, x2, y2], colour) => {
    const box = [...onScreen(x1, y1), (x2 - x1) * view.zoom, (y2 - y1) * view.zoom];
    [pen.strokeStyle, pen.lineWidth] = ["black", 3];
    pen.strokeRect(...box);
    [pen.strokeStyle, pen.lineWidth] = [colour, 1.5];
    pen.strokeRect(...box);
  };
  if (photo.frame) outline(photo.frame, "#00c8ff");
  for (const mark of draft ? [...photo.work.marks, [chosenClass, ...draft]] : photo.work.marks) {
    const [x, y] = onScreen(mark[1], mark[2]);
    if (isBox(mark)) outline(mark.slice(1), colourOf(mark[0]));
    else if (x > -radius && y > -radius && x < width + radius && y < height + radius) {
      [pen.fillStyle, pen.strokeStyle, pen.lineWidth] = [colourOf(mark[0]), "black", 1];
      pen.beginPath();
      pen.arc(x, y, radius, 0, 2 * Math.PI);
      pen.fill();
      pen.stroke();
    }
  }
}

// The mouse, a pen and fingers

const pointers = new Map(); // Where each one that is down is.
let gesture = null; // {start, does}: a "click" until it has moved, and then a "box" or a "move".
const distance = (one, other) => Math.hypot(one[0] - other[0], one[1] - other[1]);

function placeOf(event) {
  const { left, top } = stage.getBoundingClientRect();
  return [event.clientX - left, event.clientY - top];
}

function press(event) {
  stage.setPointerCapture(event.pointerId);
  pointers.set(event.pointerId, placeOf(event));
  const moves = pointers.size > 1 || event.button !== 0 || event.shiftKey || event.ctrlKey;
  [gesture, draft] = [{ start: placeOf(event), does: moves ? "move" : "click" }, null];
}

function drag(event) {
  const [from, to] = [pointers.get(event.pointerId), placeOf(event)];
  if (!from || !gesture) return;
  pointers.set(event.pointerId, to);
  if (gesture.does === "click" && distance(gesture.start, to) > SLIP) {
    gesture.does = dragsBox ? "box" : "move";
  }
  if (gesture.does === "box") {
    const [[x1, y1], [x2, y2]] = [gesture.start, to].map(inPhoto).map(withinPhoto);
    draft = [Math.min(x1, x2), Math.min(y1, y2), Math.max(x1, x2), Math.max(y1, y2)];
    redraw();
  } else if (gesture.does === "move") {
    const other = [...pointers].find(([key]) => key !== event.pointerId)?.[1];
    if (!other) return moveView(1, from, to);
    const middle = ([x, y]) => [(x + other[0]) / 2, (y + other[1]) / 2];
    moveView(distance(to, other) / (distance(from, other) || 1), middle(from), middle(to));
  }
}

function release(event) {
  if (!pointers.delete(event.pointerId) || pointers.size) return;
  if (event.type === "pointerup" && isShown && kind !== "labels") {
    const shortSide = draft ? Math.min(draft[2] - draft[0], draft[3] - draft[1]) : 0;
    if (shortSide >= 1 && shortSide * view.zoom > 3) {
      setMarks([...photo.work.marks, [chosenClass, ...draft]]);
    } else if (draft) say("That box was too thin, and is not kept.");
    else if (gesture?.does === "click") click(inPhoto(gesture.start), event.pointerType);
  }
  [gesture, draft] = [null, null];
  redraw();
}

/** Remove the nearest dot within reach, or else the smallest box around the place; or add a dot. */
function click([x, y], pointerType) {
  const { marks } = photo.work;
  const reach = (dotRadius() + (pointerType === "touch" ? 8 : 2)) / view.zoom;
  const away = (mark) => distance(centreOf(mark), [x, y]);
  const area = ([, x1, y1, x2, y2]) => (x2 - x1) * (y2 - y1);
  const dots = marks.filter((mark) => !isBox(mark) && away(mark) <= reach);
  const boxes = marks.filter(([, x1, y1, x2, y2]) => x1 <= x && x <= x2 && y1 <= y && y <= y2);
  const hit = dots.sort((a, b) => away(a) - away(b))[0] ??
    boxes.sort((a, b) => area(a) - area(b))[0];
  if (hit) setMarks(marks.filter((mark) => mark !== hit));
  else if (kind === "boxes") say("To draw a box, drag while Box is on.");
  else if (x >= 0 && y >= 0 && x <= photo.size[0] && y <= photo.size[1]) {
    setMarks([...marks, [chosenClass, ...withinPhoto([x, y])]]);
  }
}

// The CSV

function cellOf(value) {
  // A tab keeps a spreadsheet from running a name as a formula, and readers take it for padding.
  const text = typeof value === "string" && /^[=+\-@]/.test(value) ? `\t${value}` : `${value}`;
  return /[",;|\t\r\n]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text;
}

function save() {
  const done = photos.filter((one) => one.work.done);
  if (!done.length) return say("No photo is done yet, so there is nothing to save.");
  const dotted = done.find((one) => one.work.marks.some((mark) => mark.length === 3));
  const hasBoxes = done.some((one) => one.work.marks.some(isBox));
  const asBoxes = !dotted && (hasBoxes || kind === "boxes");
  const places = kind === "labels" ? [] : asBoxes ? CORNERS : ["x", "y"];
  const further = dotted && hasBoxes ? ["drawn_box"] : [];
  const parts = photo.split ? ["domain", "split"] : ["domain"];
  const columns = ["image_name", ...places, "label", ...parts, ...further, "checksum"];
  const lines = [columns.join()];
  for (const { path, work, ...own } of done) {
    for (const mark of work.marks.length ? work.marks : [[""]]) {
      const [label, xmin, ymin, xmax, ymax] = mark;
      const [x, y] = mark.length > 1 ? centreOf(mark).map((value) => +value.toFixed(2)) : [];
      const row = { ...own, image_name: path, x, y, xmin, ymin, xmax, ymax, label };
      if (isBox(mark)) row.drawn_box = mark.slice(1).join(" ");
      lines.push(columns.map((column) => cellOf(row[column] ?? "")).join());
    }
  }
  const link = document.createElement("a");
  // Without the byte-order mark, Excel garbles accents.
  link.href = URL.createObjectURL(new Blob([`\ufeff${lines.join("\n")}\n`], { type: "text/csv" }));
  link.download = csvName;
  link.click();
  const begun = photos.filter((one) => isTouched(one) && !one.work.done);
  say(
    `Saved ${counted(done.length, "photo")} as ${csvName}, among your downloads.`,
    "If that name was taken, the browser has added a number: use the newest file.",
    begun.length && `Left out as not done: ${counted(begun.length, "photo")}, as ${begun[0].name}.`,
    further.length && `Boxes will train as dots, since there are dots too, as in ${dotted.name}.`,
  );
}

/** Read a table as objects by column, with any of a spreadsheet's delimiters and encodings. */
function rowsOf(bytes) {
  const encoding = { 255: "utf-16le", 254: "utf-16be" }[bytes[0]] ?? "utf-8";
  const text = new TextDecoder(encoding, { fatal: true }).decode(bytes);
  const header = text.match(/^.*\bimage.?name\b.*$/im);
  const delimiter = header?.[0].match(/[,;\t|]/)?.[0];
  if (!delimiter) throw new Error("It is not a table with the column image_name.");
  const cell = ` *(?:"((?:[^"]|"")*)" *|([^${delimiter}\r\n]*))([${delimiter}]|\r\n?|\n|$)`;
  const lines = [[]];
  for (const [, quoted, plain, end] of text.slice(header.index).matchAll(new RegExp(cell, "g"))) {
    lines.at(-1).push((quoted?.replaceAll('""', '"') ?? plain).trim());
    if (end !== delimiter) lines.push([]);
  }
  const columns = lines[0].map((name) => name.toLowerCase().replace(/[\W_]/g, ""));
  const above = text.slice(0, header.index).split("\n").length;
  return lines.flatMap((cells, at) => {
    if (!cells.some(Boolean) || `${cells}` === `${lines[0]}`) return [];
    const row = Object.fromEntries(columns.map((column, place) => [column, cells[place] ?? ""]));
    const isRagged = cells.slice(columns.length).some(Boolean);
    if (isRagged) throw new Error(`Row ${above + at} has more cells than the header.`);
    return [{ ...row, number: above + at }];
  });
}

function markOf(row, size) {
  const columns = [CORNERS, ["x", "y"]].find((names) => names.every((name) => name in row)) ?? [];
  if ((kind === "labels") !== !columns.length || (kind === "labels" && !("label" in row))) {
    const wanted = kind === "labels" ? "label, and no coordinates" : "x and y, or xmin to ymax";
    throw new Error(`This page reads a table with the columns ${wanted}.`);
  }
  const hasOneClass = classes.length === 1 || !("label" in row || "class" in row);
  const typed = row.label || row.class || (hasOneClass ? classes[0] : "");
  const alike = (name) => name.localeCompare(typed, "en", { sensitivity: "accent" }) === 0;
  const label = classes.includes(typed) ? typed : classes.find(alike) ?? typed;
  const cells = row.drawnbox?.match(/\S+/g) ?? columns.map((column) => row[column]);
  if (!(kind === "labels" ? label : cells.some(Boolean))) return null;
  // 1,024 could be either of two numbers.
  const isNumber = (text) => /^(?![1-9]\d{0,2},\d{3}$)\d*[.,]?\d+(e[-+]?\d+)?$/i.test(text);
  const place = cells.map((text) => (isNumber(text) ? +text.replace(",", ".") : Number.NaN));
  if (!label || !place.every((value, at) => value <= size[at % 2] + 1)) {
    throw new Error(`Row ${row.number} needs a class and a place in its photo: ${cells.join(" ")}`);
  }
  return [label, ...place];
}

/** Find a row's photo by its checksum, if it has one, and by as much of its path as agrees. */
function photoOf({ imagename, checksum }) {
  const parts = (path) => path.normalize().toLowerCase().split(/[/\\]/).reverse();
  const wanted = parts(imagename);
  const fits = photos.filter((one) => !checksum || one.checksum === checksum.toLowerCase());
  const depths = fits.map((one) => [...parts(one.path), null].findIndex((p, i) => p !== wanted[i]));
  const best = depths.reduce((most, depth) => Math.max(most, depth), checksum ? 0 : 1);
  const found = fits.filter((_, at) => depths[at] === best);
  return found.length === 1 ? found[0] : null;
}

function openTable(bytes) {
  const [found, marksOf, strays] = [new Map(), new Map(), new Set()];
  for (const row of rowsOf(bytes)) {
    const key = `${row.checksum} ${row.imagename}`;
    if (!found.has(key)) found.set(key, photoOf(row));
    const one = found.get(key);
    if (!one) strays.add(row.imagename);
    const mark = one && markOf(row, one.size);
    if (!one || (kind === "labels" && !mark)) continue;
    if (!marksOf.has(one)) marksOf.set(one, []);
    if (mark) marksOf.get(one).push(mark);
  }
  if (!marksOf.size) throw new Error("It has marks for none of the photos on this page.");
  const differs = ([one, marks]) => isTouched(one) && `${marks}` !== `${one.work.marks}`;
  const clashes = [...marksOf].filter(differs).map(([one]) => one);
  const question = `Replace your marks on ${counted(clashes.length, "photo")} with the file's?`;
  if (clashes.length && !confirm(`${question} Cancel keeps yours, and opens the others.`)) {
    for (const one of clashes) marksOf.delete(one);
  }
  if (marksOf.size) change([...marksOf].map(([one, marks]) => [one, { marks, done: true }]));
  const [stray] = strays;
  say(
    `Opened the marks of ${counted(marksOf.size, "photo")}.`,
    stray !== undefined &&
      `Keep that file: this page lacks ${counted(strays.size, "photo")} of it, as ${stray}.`,
  );
}

async function openFile() {
  const [file] = $("file").files;
  try {
    openTable(new Uint8Array(await file.arrayBuffer()));
  } catch (error) {
    const reason = error instanceof TypeError ? 'Save it as "CSV UTF-8".' : error.message;
    say(`Cannot open ${file.name}.`, reason);
  }
  $("file").value = "";
}

// Buttons and keys

const step = (by) => show(photos[photos.indexOf(photo) + by]);
const BUTTONS = {
  help: () => $("guide").showModal(),
  open: () => $("file").click(),
  save,
  previous: () => step(-1),
  next: () => step(1),
  undo: () => travel(undos, redos),
  smaller: () => zoomBy(1 / 1.5),
  larger: () => zoomBy(1.5),
  fit,
  box: () => {
    dragsBox = !dragsBox;
    refresh();
  },
  empty: markEmpty,
  reopen: () => change([[photo, { ...photo.work, done: false }]]),
  done: accept,
};
const SHORTCUTS = {
  enter: accept,
  arrowleft: BUTTONS.previous,
  arrowright: BUTTONS.next,
  "-": BUTTONS.smaller,
  "+": BUTTONS.larger,
  "=": BUTTONS.larger,
  "?": BUTTONS.help,
  "ctrl s": save,
  "ctrl z": BUTTONS.undo,
  "ctrl shift z": () => travel(redos, undos),
  "ctrl y": () => travel(redos, undos),
};

function pressKey(event) {
  const key = event.key.toLowerCase();
  const isOwn = key === "enter" && event.target !== document.body; // It presses a focused button.
  if ($("guide").open || event.altKey || isOwn) return;
  const held = event.ctrlKey || event.metaKey ? `ctrl ${event.shiftKey ? "shift " : ""}` : "";
  const name = held || key.length > 1 ? undefined : classes[KEYS.indexOf(key)];
  const action = name === undefined ? SHORTCUTS[held + key] : () => choose(name);
  if (!action) return;
  event.preventDefault();
  // A key that is held must not label photo after photo.
  if (!event.repeat || (name === undefined && key !== "enter")) action();
}

for (const [at, one] of photos.entries()) {
  one.option = $("photos").appendChild(new Option("", at + 1));
  setWork(one, firstWork(one));
}
await restore(photos);

for (const [name, action] of Object.entries(BUTTONS)) $(name).onclick = action;
$("file").onchange = openFile;
$("photos").onchange = ({ target }) => {
  show(photos[target.selectedIndex]);
  target.blur();
};
Object.assign(stage, { onpointerdown: press, onpointermove: drag, oncontextmenu: () => false });
Object.assign(stage, { onpointerup: release, onpointercancel: release });
stage.onwheel = (event) => {
  event.preventDefault();
  const pixels = event.deltaY * (event.deltaMode ? 30 : 1) * (event.ctrlKey ? 5 : 1); // A pinch.
  moveView(2 ** (-clamp(pixels, -150, 150) / 300), placeOf(event));
};
addEventListener("keydown", pressKey);
// A clicked button does not take the focus, so Enter still means Done.
addEventListener("mousedown", (event) => event.target.closest("button") && event.preventDefault());
addEventListener("beforeunload", (event) => $("unkept").hidden || event.preventDefault());
otherTabs.onmessage = ({ data }) =>
  restore(photos.filter((one) => data.includes(storageKey(one)))).then(refresh);

show(photos[location.hash.slice(1) - 1] ?? photos.find((one) => !one.work.done) ?? photo);
new ResizeObserver(fit).observe(stage);
