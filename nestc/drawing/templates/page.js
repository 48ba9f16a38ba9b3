// Shows an element's <title> at once, where the browser would wait, and lights a bar's waits.
const tip = document.getElementById("tip");
const OFFSET = 14;

function light(bar, isLit) {
  if (!bar.id) return;
  for (const wait of document.querySelectorAll(`[data-from="${bar.id}"], [data-to="${bar.id}"]`)) {
    wait.classList.toggle("lit", isLit);
  }
}

function beside(pointer, size, room) {
  const after = pointer + OFFSET;
  return `${after + size < room ? after : Math.max(0, pointer - OFFSET - size)}px`;
}

for (const title of document.querySelectorAll("svg title")) {
  const owner = title.parentElement;
  owner.setAttribute("aria-label", title.textContent);
  title.remove();
  owner.addEventListener("pointermove", (event) => {
    tip.textContent = title.textContent;
    tip.hidden = false;
    tip.style.left = tip.style.top = 0; // to be measured at its full width
    const { width, height } = tip.getBoundingClientRect();
    tip.style.left = beside(event.clientX, width, innerWidth);
    tip.style.top = beside(event.clientY, height, innerHeight);
    light(owner, true);
  });
  owner.addEventListener("pointerleave", () => {
    tip.hidden = true;
    light(owner, false);
  });
}
