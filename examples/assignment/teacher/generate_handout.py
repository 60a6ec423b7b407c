"""Write the generated parts of student/: functions.py, which is solution.py without the function bodies, and model/.

python examples/assignment/teacher/generate_handout.py
"""

import ast
import shutil
from pathlib import Path

SOLUTION = Path(__file__).resolve().with_name("solution.py")
STUDENT_DIRECTORY = SOLUTION.parents[1] / "student"
LAB_MODEL = SOLUTION.parents[2] / "lab" / "second"


def remove_function_bodies(source: str) -> str:
    """Replace everything after each top-level function's docstring with a `raise`."""
    lines = source.splitlines(keepends=True)
    for node in reversed(ast.parse(source).body):
        if isinstance(node, ast.FunctionDef):
            if not ast.get_docstring(node):
                raise ValueError(f"{node.name} needs a docstring with its formula and shapes.")
            stub = f'    raise NotImplementedError("{node.name} is not implemented in functions.py")\n'
            lines[node.body[0].end_lineno : node.end_lineno] = [stub]
    return "".join(lines)


def main() -> None:
    blank = remove_function_bodies(SOLUTION.read_text(encoding="utf-8"))
    (STUDENT_DIRECTORY / "functions.py").write_text(blank, encoding="utf-8")
    shutil.copytree(LAB_MODEL, STUDENT_DIRECTORY / "model", dirs_exist_ok=True)
    print(f"Wrote functions.py and model/ in {STUDENT_DIRECTORY}")


if __name__ == "__main__":
    main()
