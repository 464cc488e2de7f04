// JupyterLab's settings of MathJax. The menu is off, since its entries would load more scripts.
MathJax = {
  tex: {inlineMath: [["$", "$"], ["\\(", "\\)"]]},
  options: {enableMenu: false, ignoreHtmlClass: "widget"},
};
