// Starts reveal.js. A clicker's PageDown and PageUp always change the slide, and a focused control keeps all other keys.
const inControl = event => event.target.closest?.(".controls");
const leaveControl = () => Reveal.getCurrentSlide().focus({preventScroll: true});  // so Tab finds this slide's first control

addEventListener("keydown", event => {
  const action = {PageDown: Reveal.next, PageUp: Reveal.prev, Escape: leaveControl}[event.key];
  if (action && inControl(event)) {
    event.preventDefault();  // a slider would jump
    event.stopPropagation();
    action();
  }
}, true);

for (const slide of document.querySelectorAll("section")) slide.tabIndex = -1;
for (const link of document.querySelectorAll("a[href^='data:']")) link.download = "";  // a browser opens no such link

Reveal.on("slidechanged", leaveControl);
Reveal.initialize({
  width: 1280,
  height: 720,
  margin: 0,
  maxScale: 4,
  center: false,
  display: "flex",
  transition: "none",
  controls: false,
  slideNumber: "c/t",
  navigationMode: "linear",  // the arrows leave out no sub-slide
  plugins: [RevealNotes],  // S opens the speaker's view
  hash: true,  // a reload stays on its slide
  overview: false,  // it would show the answers
  scrollActivationWidth: null,  // and so would the scrolling view of a narrow window
  keyboardCondition: event => !inControl(event),
});
