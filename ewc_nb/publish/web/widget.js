// Gives each widget its controls. widgets/frames.py writes the tree: a level for each control, and frames at the leaves.
for (const widget of document.querySelectorAll(".widget")) {
  const {controls, tree} = JSON.parse(widget.dataset.frames);
  const [image, said] = [widget.querySelector("img"), widget.querySelector(".said")];

  for (const control of controls) {
    const isMenu = !["range", "checkbox"].includes(control.kind);
    const input = document.createElement(isMenu ? "select" : "input");
    if (!isMenu) input.type = control.kind;
    input.autocomplete = "off";  // or after Back the browser would restore a setting, but not its picture
    const [box, name, readout] = ["label", "span", "b"].map(tag => document.createElement(tag));
    box.className = control.kind;
    box.append(...(control.kind === "checkbox" ? [input, name] : [name, input, readout]));
    widget.querySelector(".controls").append(box);
    Object.assign(control, {input, box, name, readout, wanted: {label: control.start}});
    input.oninput = () => {
      control.wanted = control.options[isMenu ? input.selectedIndex : +(control.kind === "range" ? input.value : input.checked)];
      show();
    };
  }

  // What an outer control offers can change what an inner one has: then the next larger value serves.
  function place({options, wanted}) {
    const same = options.findIndex(option => option.label === wanted.label);
    return same >= 0 ? same : Math.min(options.filter(option => option.number < wanted.number).length, options.length - 1);
  }

  function show() {
    const unused = new Set(controls);
    let node = tree;
    while (node.options) {
      const control = controls[node.control], {input} = control;
      control.options = node.options;
      input.ariaLabel = control.name.textContent = node.name;
      const chosen = place(control);
      node = node.options[chosen];
      if (control.wanted.number === undefined) control.wanted = node;
      if (control.kind === "checkbox") {
        input.checked = node.label === "on";
      } else if (control.kind === "range") {
        input.max = control.options.length - 1;
        input.value = chosen;
        input.ariaValueText = control.readout.textContent = node.label;
      } else {
        input.replaceChildren(...control.options.map(option => new Option(option.label)));
        input.selectedIndex = chosen;
      }
      unused.delete(control);
    }
    for (const control of controls) control.box.hidden = unused.has(control);
    [image.src, image.alt, said.innerHTML] = [node.src, node.alt, node.text];
  }

  show();
  addEventListener("pageshow", () => setTimeout(show));
}
