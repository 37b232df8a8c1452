# TEMPORARY
from evalmatrix.stats.agreement import corrected_rate
from evalmatrix.store.analysis import LABEL as LABEL
from evalmatrix.store.analysis import LABELLED_VERDICT as LABELLED_VERDICT

correct = corrected_rate
