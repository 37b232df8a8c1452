// The list of runs, kept up to date. The form stays as it is for as long as it offers the same runs.

watch({}, Number(document.querySelector("main").dataset.version), async () => {
  const page = await newerPage();
  const [form, scrolled] = [$("sides"), $("runs").scrollTop];
  const focused = form?.contains(document.activeElement) && document.activeElement;
  if (form?.isEqualNode(page.getElementById("sides"))) page.getElementById("sides").replaceWith(form);
  document.querySelector("main").replaceWith(page.querySelector("main"));
  $("runs").scrollTop = scrolled;
  if (focused) focused.focus({ preventScroll: true });
});
