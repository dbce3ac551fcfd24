// What both pages use. Anyone's text enters a page only through `make`, and so never as markup.

const byId = (id) => document.getElementById(id);

function make(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  for (const child of children.flat()) {
    if (child) element.append(child);
  }
  return element;
}

function counted(count, noun) {
  return `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
}

// The address holds all that a view needs, so a reload, a link and the Back button all give the same view.

function readAddress() {
  return Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
}

function addressOf(view) {
  const given = Object.entries(view).filter(([, value]) => value);
  return `#${new URLSearchParams(given)}`;
}

function onLinks(follow) {
  addEventListener("hashchange", follow);
  // A link to the view that is shown changes no address, and must still lead there.
  addEventListener("click", (event) => {
    if (event.target.closest("a")?.href === location.href) follow();
  });
}

// Each control is named after its key in the address. Typing replaces the address, so Back skips single letters.
function bindControls(form, keysToDrop, show) {
  form.addEventListener("submit", (event) => event.preventDefault());
  form.addEventListener("input", (event) => {
    const view = { ...readAddress(), [event.target.name]: event.target.value };
    for (const key of keysToDrop(event.target.name)) delete view[key];
    history.replaceState(null, "", addressOf(view));
    show();
  });
}

function setControls(form, view) {
  for (const control of form.elements) {
    const value = view[control.name] ?? "";
    // A number that is half typed has the value "", and must not be wiped.
    if (control.value !== value) control.value = value;
    if (control.selectedIndex === -1) control.selectedIndex = 0;
  }
}

function markCurrent(list, isCurrent) {
  for (const link of list.querySelectorAll("a")) link.ariaCurrent = isCurrent(link);
}

// Moves the keyboard to a part of the page, and scrolls only if its top is out of sight.
function goTo(element, frame = element) {
  element.focus({ preventScroll: true });
  const top = frame.getBoundingClientRect().top;
  if (top < 0 || top > innerHeight / 2) frame.scrollIntoView();
}
