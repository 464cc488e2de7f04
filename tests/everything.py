"""A notebook with everything that a lecturer may write, for comparing pages and slides with JupyterLab."""

import base64
from io import BytesIO

import nbformat
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook, new_raw_cell
from PIL import Image

TEXTS = r"""
# Everything with $\theta$

$\newcommand{\fisher}{\mathcal F}\DeclareMathOperator{\tr}{tr}$ Macros are defined here.
---8<---
Used here: $\tr \fisher$, $\log 9$, $a*b*c$, $x_i + y_i < z_i$, *in $a*b$ italics* and $\Big(\sum_i g_i\Big)^2$.
---8<---
\begin{align}
a &= b + c \\
- d &= e
\end{align}
---8<---
$$
\begin{aligned} F &= \mathbb E\left[g^2\right] \\ &= \begin{pmatrix} 1 & 2 \\ 3 & 4 \end{pmatrix} \end{aligned} \tag{1}
$$

Then \\(x^2\\), and \\[y^2\\]
---8<---
Unmatched: $\left( x$. Unknown: $\nosuchmacro$. Packages: $\cancel{x} {\color{red} y} \boldsymbol\mu \ce{H2O}$.
---8<---
Loaded on demand: $\require{physics} \dv{f}{x}$.
---8<---
| Name | Formula |
|:--|--:|
| size | $|x|$ |
| given | $p(y \mid x) \|g\|$ |
| code | `a \| b` |
---8<---
> Quoted: $$a = b$$

1. First

   $$c = d$$
2. Second
   - nested, ~~struck~~, **bold**
   - [x] done
---8<---
A sum over lines
$$
a
+ b
- c
$$
in one paragraph.
---8<---
It costs \\$5 or \\$6, and `$HOME` or `$PATH` is code.
---8<---
It costs \$7 or \$8.
---8<---
```python
price = "$1 < $2"
```

    indented $a|b$ <i>
---8<---
<details open><summary>Answer $a<b$</summary>

It is **$c_1 * c_2 * c_3$**.

</details>
---8<---
<div class="alert alert-info">A box with $x<y$ that is never closed
---8<---
![dot](./net.png) ![spaced](img/my%20net.png) <img src="net.png" width="20" alt="sized">
![attached](attachment:a.png) <img src="attachment:a.png" alt="attached by HTML">
---8<---
[Up](#Everything-with-$\theta$), [the data](data/table.csv), <https://example.org>, R&D, a < b, {{ braces }}, ünï 漢
"""
CODE = r"""
import sys
import ipywidgets as w, matplotlib.pyplot as plt, pandas as pd
from IPython.display import HTML, JSON, SVG, Image, Javascript, Latex, Markdown, Math, clear_output, display
Math(r"\fisher = \frac{1}{2}")
---8<---
display(Latex(r"\begin{equation} e = mc^2 \end{equation}"), Markdown("**Bold** $k_1$"), HTML("<i>Slanted</i> $m$"))
---8<---
print("gone")
clear_output()
print("\x1b[31mred\x1b[0m <b>$1 and $2</b>")
print("10%\r100%")
print("to stderr", file=sys.stderr)
---8<---
pd.read_csv("data/table.csv")
---8<---
plt.figure(figsize=(2, 1)).gca().plot([0, 1]);
---8<---
svg = '<svg xmlns="http://www.w3.org/2000/svg" width="30" height="30"><circle cx="15" cy="15" r="15"/></svg>'
display(Image("net.png"), Image("net.gif"), Image(url="net.png"), SVG(svg))
---8<---
Javascript("element.append('From a ' + 'script')")
---8<---
JSON({"depth": 3})
---8<---
@w.interact(power=(1, 5), colour=["red", "blue"])
def draw(power, colour):
    print("The power is", power)
    plt.figure(figsize=(2, 1)).gca().plot([0, 1, 2**power], colour)
    plt.show()
---8<---
w.VBox([w.HTML("<b>In a box</b>"), w.Label("A <label>"), w.Image(value=open("net.png", "rb").read())])
---8<---
%%bash
echo from bash
"""


def picture(kind):
    buffer = BytesIO()
    Image.new("RGB", (40, 30), "orange").save(buffer, kind)
    return buffer.getvalue()


def write_everything(folder):
    """Returns the notebook's path."""
    files = {"net.png": picture("png"), "net.gif": picture("gif"), "img/my net.png": picture("png")}
    for name, content in (files | {"data/table.csv": b"a,$b$\n1,2\n"}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    cells = [new_markdown_cell(text.strip()) for text in TEXTS.split("---8<---")]
    cells[-2].attachments = {"a.png": {"image/png": base64.b64encode(picture("png")).decode()}}
    cells += [new_code_cell(code.strip()) for code in CODE.split("---8<---")]
    cells += [new_code_cell("1 / 0", metadata={"tags": ["raises-exception"]}), new_raw_cell("Raw <b>$text$</b>")]
    kernel = {"name": "python3", "display_name": "Python 3"}
    nbformat.write(new_notebook(cells=cells, metadata={"kernelspec": kernel}), folder / "12_everything.ipynb")
    return folder / "12_everything.ipynb"
