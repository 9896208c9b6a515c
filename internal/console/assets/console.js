// Conveniences only: every page works without this script.
"use strict";

// "/" goes to the search field.
addEventListener("keydown", (event) => {
  const search = document.querySelector("input[type=search]");
  const typing = event.target.matches("input, textarea, select");
  if (event.key === "/" && search && !typing && !event.ctrlKey && !event.metaKey) {
    event.preventDefault();
    search.focus();
    search.select();
  }
});

// Browsers offer the clipboard only on localhost and over HTTPS.
for (const name of navigator.clipboard ? document.querySelectorAll(".copyable") : []) {
  const button = Object.assign(document.createElement("button"), { type: "button", className: "copy", textContent: "Copy" });
  button.addEventListener("click", async () => {
    await navigator.clipboard.writeText(name.textContent);
    button.textContent = "Copied";
    setTimeout(() => (button.textContent = "Copy"), 1500);
  });
  name.after(button);
}

for (const heading of document.querySelectorAll("[data-tick-all]")) {
  const all = Object.assign(document.createElement("input"), { type: "checkbox", ariaLabel: "Tick all on this page" });
  all.addEventListener("change", () => {
    for (const box of heading.closest("table").querySelectorAll("td input[type=checkbox]")) {
      box.checked = all.checked;
    }
  });
  heading.append(all);
}

// An upload does not say when its files were written. An export is as old as its oldest part.
document.querySelector("input[name=export]")?.addEventListener("change", ({ target }) => {
  const written = Array.from(target.files, (file) => file.lastModified);
  target.form.elements.exported.value = written.length ? new Date(Math.min(...written)).toISOString() : "";
});
