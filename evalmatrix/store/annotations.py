"""Queries on a run's labels and reviews, for `Results.query`."""

JUDGED_CASES = "SELECT DISTINCT case_id FROM audits WHERE purpose <> 'check'"
ANNOTATED_CASES = "SELECT DISTINCT case_id, kind FROM annotations"
# Takes the kind. A later row replaces an earlier one.
ANNOTATIONS_OF_KIND = "SELECT case_id, subject, value FROM annotations WHERE kind = ? ORDER BY recorded_at"
# Takes the reviewing model's name, and gives its latest finding on each subject.
REVIEW_FINDINGS = """
    SELECT case_id, persona, scenario, verdict, subject, (value ->> 'problem')::BOOLEAN AS problem,
           value ->> 'reason' AS reason, value ->> 'quote' AS quote
    FROM annotations JOIN conversations USING (run_id, case_id, execution_id)
    WHERE kind = 'review' AND (value ->> 'model') = ?
    QUALIFY row_number() OVER (PARTITION BY execution_id, subject ORDER BY annotations.recorded_at DESC) = 1
    ORDER BY scenario, persona, case_id, subject"""
