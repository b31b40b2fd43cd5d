// Keeps a notebook's still up to date in a page that was reloaded. See still.py.
//
// A notebook does not save an output's display id, so after a reload JupyterLab drops the kernel's updates of
// it. They are caught here, and the still is found by its class. Other front ends have no such `context`.

// Returns a function that ends it.
function followStill(model) {
  const { name } = model.get("_facts");
  const { kernel, context } = model.widget_manager ?? {};
  if (!kernel || !context) return () => {};

  function receive(_, { header, content }) {
    if (header.msg_type !== "update_display_data" || content.transient?.display_id !== name) return;
    for (const cell of context.model.cells) {
      if (cell.outputs) replaceStills(cell.outputs, name, content.data);
    }
  }
  kernel.iopubMessage.connect(receive);
  return () => kernel.iopubMessage.disconnect(receive);
}

function replaceStills(outputs, name, data) {
  for (let index = 0; index < outputs.length; index++) {
    const html = [outputs.get(index).data["text/html"] ?? ""].flat().join("");
    const isStill = html.startsWith(`<div class="videoarray-still ${name}">`);
    if (isStill && html !== data["text/html"]) {
      outputs.set(index, { output_type: "display_data", data, metadata: {} });
    }
  }
}
