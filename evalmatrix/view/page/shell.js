startTheme($("theme"));
