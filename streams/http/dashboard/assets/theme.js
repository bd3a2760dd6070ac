// Sets the theme before the first paint, to avoid a flash of the light theme.
{
  const darkQuery = matchMedia("(prefers-color-scheme: dark)");
  const applyTheme = (theme) => {
    document.documentElement.dataset.theme = theme;
    dispatchEvent(new Event("theme"));
  };
  const getPreferredTheme = () => localStorage.getItem("lowtide-theme") ?? (darkQuery.matches ? "dark" : "light");
  darkQuery.addEventListener("change", () => applyTheme(getPreferredTheme()));
  addEventListener("switch-theme", () => {
    const theme = getPreferredTheme() === "dark" ? "light" : "dark";
    if ((theme === "dark") === darkQuery.matches) localStorage.removeItem("lowtide-theme");
    else localStorage.setItem("lowtide-theme", theme);
    applyTheme(theme);
  });
  applyTheme(getPreferredTheme());
}
