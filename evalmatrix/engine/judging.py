from evalmatrix.engine.stored import JudgeOptions as JudgeOptions  # TEMPORARY
from evalmatrix.engine.stored import judge_options as judge_options
