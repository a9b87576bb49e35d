const tip = document.getElementById("tip");

// A drawing's <title> would show after a delay, and never on a touch screen.
function showTip(event) {
  const shape = event.target.closest(".hover rect");
  tip.hidden = !shape;
  if (!shape) return;
  const title = shape.querySelector("title");
  if (title) {
    shape.dataset.tip = title.textContent;
    title.remove();
  }
  tip.textContent = shape.dataset.tip;
  const { clientWidth, clientHeight } = document.documentElement;
  const below = event.clientY + 16;
  const fitsBelow = below + tip.offsetHeight < clientHeight;
  tip.style.left = `${Math.max(4, Math.min(event.clientX + 14, clientWidth - tip.offsetWidth - 4))}px`;
  tip.style.top = `${fitsBelow ? below : Math.max(4, event.clientY - tip.offsetHeight - 12)}px`;
}
addEventListener("pointermove", showTip);
addEventListener("pointerdown", showTip);
addEventListener("scroll", () => (tip.hidden = true));

let unfolded = [];
addEventListener("beforeprint", () => {
  unfolded = [...document.querySelectorAll("details:not([open])")];
  for (const details of unfolded) details.open = true;
});
addEventListener("afterprint", () => {
  for (const details of unfolded) details.open = false;
});
