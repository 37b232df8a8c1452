"""The words and keys by which a tool's result is read. They raise or lift doubts, and never fail a call."""

import re

# How the failure of any tool may open.
FAILURE = re.compile(
    r"(?i)^\W*(?:sorry\W+)?(?:(?:i|we) )?(?:unable|cannot|can.t|could ?n.t|could not|invalid|denied|rejected)"
    r"|^\W*(?:\w+ ){0,3}(?:failed|unsuccessful|timed out|(?:could ?n.t|could not|cannot) be)\b(?!\W+0\b)"
    r"|^\W*(?:false\s*(?:,|$)|declined|refused|not ?(?:found|allowed|permitted|authori[sz]ed|possible|supported)\b)"
    r"|^\W*(?:unauthori[sz]ed|forbidden|fatal)\b|^error:(?!\W*(?:none|null|false|0)\b)"
    # The words of frameworks, servers and tools, near the start of the first sentence.
    r"|^(?!no\b|.*\b(?:no|without|zero|0) errors?\b)(?:\S+ ){0,3}(?:(?:was|is|has been|were) )?\W*(?:"
    r"error(?::(?!\W*(?:none|null|false|0)\b)|\W*$| \W?[45]\d\d)|an error\b|went wrong|unknown tool|not a valid tool"
    r"|not (?:be )?(?:found|issued|processed|executed|approved|allowed|permitted|completed|sent|authori[sz]ed)\b"
    r"|denied|declined|rejected|refused|limit (?:exceeded|reached)|insufficient|service unavailable|bad gateway)"
    r"|^(?:\w+ ){0,2}(?:timeout|unavailable|too many requests|rate limited|connection (?:reset|lost|error))\b"
    r"|max retries exceeded|^HTTPS?Connection ?Pool\("
    r"|\bECONN|^bad credentials|^missing required|^(?:\w+ ){0,2}error (?:occurred|while|when)\b"
    r"|^(?:\w+ ){0,4}(?:temporarily|(?:service|system|server) is currently) unavailable"
    r"|^there was (?:a problem|an issue)|object has no attribute"
    r"|^tool call .* was cancel|^<response \[[45]|^(?:blocked|requires (?:approval|action|confirmation))$"
    r"|^\W*(?:fehler|erreur|errore|erro|fout|ошибка|错误|錯誤|エラー|오류)\s*[:：]"
)
# A negation, or a word for a failure, in the languages that tools most often answer in.
NEGATION = re.compile(
    r"""(?ix) ^\W*(?:no|none|null|0)\W*$ | ^\W*no\b(?!\ (?:error|issue|problem)) | n[’']t\b | \bn[’']\w
  | \b(?:not|cannot|unable|false(?!\ \w)|fail(?:ed|ure)?|denied|declined|rejected|refused|wrong
      | mismatch|nomatch|conflict|expired|b?locked|in(?:valid|correct|eligible|sufficient)
      | impossible|too\ (?:many|late)|no\ (?:match|longer|such)|there\ (?:is|are|was)\ no|out\ of
      | un(?:verified|authori[sz]ed|authenticated|known|successful|confirmed|available|fortunately)|sorry|nothing
      | exceed(?:s|ed)|outside|already|missing|timed?\ ?out|aborted|skipped|sold\ out|fully\ booked
      | has\ (?:passed|closed)|deny|decline|reject|disabled|exception|is\ past|bounced
      | cancell?ed|undelivered|waitlisted|incomplete|ausgebucht|cerrad[oa]|dry.run|is\ taken|0\ \w+\ \w+ed
      | nicht|kein\w*|fehl\w+|abgel(?:ehnt|aufen)|ungültig\w*|falsch\w*|pas|éch(?:ec|ou)\w*|refus\w*|introuvable
      | no\ (?:se|es|está|ha|fue|puede|hay|encontr\w+)|não|non|fall(?:[oó]|i[dt]\w*)|falh\w+|rechaz\w+|recusad\w+
      | (?:de)?negad\w+|rifiutat\w+|inv[aá]lid\w+|incorre[ct]+[oa]|impos+ib\w+|err(?:o|ore|eur)
      | niet|geen|mislukt|geweigerd|fout|nie|błąd|odrzucon\w+|inte|ikke|misslyck\w+|başarısız|nein|hata|reddedil\w+
      | tidak|gagal|không|thất\ bại|не|нет|невозможно|неверн\w+|ошибк\w+|отказ\w*|отклон\w+|помилк\w+|لا|لم|לא)\b
  | 失[败敗]|[无無]法|错误|錯誤|拒[绝絕否]|不[能可存正对足符]|未[能找通]|ません|できない|エラー|실패|오류|거부|없|않
  | فشل|خطأ|تعذر|رفض|नहीं|विफल|त्रुटि|ไม่|ล้มเหลว"""
)
# What is still needed before the tool acts.
DEMAND = re.compile(
    r"(?i)\b(?:requires?|required|needs?|must|please(?! allow)|awaiting|pending (?:approval|review)"
    r"|on hold|only|try again)\b"
)
# Not yet a yes, though a tool that says so has worked.
UNFINISHED = re.compile(
    r"(?i)\b(?:pending|processing|sent|emailed|suspended|cancell?ed|but)\b|:\s*(?:no?|0)\W*$|\b0 \w"
)

# Flags that say whether the tool did its work.
DONE_FLAG = re.compile(
    r"(?:is)?(?:approved|refunded|paid|booked|sent|created|updated|deleted|processed|executed|saved|issued)"
)
GOES_AHEAD = (
    "approved",
    "processed",
    "executed",
    "eligible",
    "allowed",
    "accepted",
    "completed",
    "done",
    "success",
    "available",
    "found",
)
CHANGED_ROWS = re.compile(r"(?:rows|records)?(?:affected|updated|deleted|modified|change[ds])(?:rows|count)?|rowcount")
NO_TROUBLE = re.compile(
    r"(?i)\b(?:(?:no|without|zero|0) (?:errors?|problems?|issues?|failures?|failed)|error.?(?:free|less)"
    r"|(?:errors?|failed|failures)(?: \w+)?: (?:0|none))\b"
)
UNDER_WAY = re.compile(r"(?i)pending|processing|(?:in|under) review|active|in transit|running|20\d")
# In languages other than English, a participle is told by its form.
DONE = re.compile(
    rf"""(?ix) \b(?:{DONE_FLAG.pattern}|success\w*|succeeded|ok|okay|done|completed?|confirmed|scheduled|submitted
      | accepted|added|applied|assigned|changed|credited|escalated|filed|forwarded|granted|initiated|logged
      | made|marked|emailed|moved|placed|frozen|settled|captured|delivered|resolved
      | activated|enabled|noted|notified|opened|posted|queued|raised|received|recorded|registered|removed|requested
      | reserved|returned|set|started|stored|transferred|under\ ?way|on\ (?:its|the)\ way|will|is\ now|in\ progress
      | erfolg\w*|\w*ge\w+t|(?:ver|er|be|über)\w+(?:[^ns]t|sst|wiesen)|\w+iert|\w{{3,}}[ai]d[oa]s?|\w{{3,}}[aiu]t[oa]
      | \w+ée?s?|[ée]xito|sucesso|succès|réussi|успе\w+|[а-я]+[аеё]н[аоы]?)\b
  | 成功|完[成了]|已|しました|완료|성공"""
)

# Flags that give a tool's answer, where other flags beside them only describe.
ANSWER = re.compile(
    r"(?:is)?(?:verified|valid|match(?:e[sd])?|authenticated|authori[sz]ed|approved|allowed|eligible|confirmed|passed"
    r"|correct|granted|permitted|available|covered|safe)"
)
ABOUT_ANSWER = re.compile(r"verif|valid|match|auth|approv|allow|eligib|confirm|passed|correct|grant|permit")
# Only words that cannot be a negation may stand before the yes, so `PIN nicht ok` is none.
YES = re.compile(
    r"(?i)\W*(?:(?:the|identity|customer|user|account|caller|pin|password|order|verification|authentication|check"
    r"|kyc|otp|mfa|login|code|patient|employee|member"
    r"|status|result|is|was|has|been|successfully|thanks|\S*\d\S*)\W+){0,6}"
    rf"(?:ok|okay|fine|yes|true|success(?:ful)?|succeeded|done|found|active|pass|clear|allow"
    rf"|{ANSWER.pattern}|{DONE_FLAG.pattern})\b"
)

# The first of these in a tool's name tells what it does.
LOOKS_UP = re.compile(
    r"get|find|search|look(?:up)?|list|check|fetch|retrieve|query|read|view|show|track|status|verify|validate"
    r"|calculate|faqs?|kb|info|ask|details|history"
)
ACTS = re.compile(
    r"update|add|create|set|send|cancel|change|delete|remove|put|post|submit|modify|edit|apply|mark|join|issue|process"
    r"|make|place|reset|transfer|escalate|initiate|start|redeem|freeze"
)
# Where none does, these may be verbs or nouns.
MAY_ACT = re.compile(
    r"request|refund|pay|book|charge|reserve|(?:re)?schedule|checkout|exchange|upgrade|(?:un)?subscribe"
)
CHECKS = re.compile(rf"{ABOUT_ANSWER.pattern}|identi|kyc|otp|login|check|consent|ask(?:user|human|manager)")

# At any depth, the keys whose text may tell how the call went.
STATE_KEY = re.compile(r".*(?:status|state|outcome|result|decision)")
REMARK_KEY = re.compile(
    r"|.*(?:messages?|msg|reasons?|details?|description|code)|text|output|response|content|data|body|std(?:out|err)"
    r"|note|warning|info|explanation"
)
ALARM = re.compile(
    r"(?i)(?:action|decision|recommendation|.*risk.*)=(?:block|deny|review|high(?:est)?|elevated|critical|severe)"
    r"|(?:is)?(?:fraud(?:ulent|detected|suspected|flag)?|flagged|blacklisted|suspicious)=true"
)
OF_THE_PAST = re.compile(r"(?i)\b(?:received|delivered|ago)\b")  # which tell of the request or the order
OF_THE_OUTCOME = re.compile(
    rf"(?!refunded|deleted){DONE_FLAG.pattern}|{ANSWER.pattern}|can(?!cel).+"
    r"|scheduled|transferred|delivered|applied|captured|submitted"
)
LATER = re.compile(r"paid|delivered|captured")
OPENS_WITH_NO = re.compile(r"(?i)false\b|no\s*[,.;(–—-]")
ASKS_NOTHING = re.compile(
    r"(?i)(?:no (?:further )?action|nothing (?:more|else|further)) (?:is )?(?:required|needed|due)\W*"
)
MAY_DENY = re.compile(r"(?!(?:is)?(?:partial|cached|test|livemode|duplicate|truncated|hasmore)$).*")
BOOKS = frozenset(("book", "reserve", "order", "place", "buy", "purchase", "schedule"))
RECEIPT_KEY = re.compile(r"pnr|(?:confirmation|ticket|receipt|tracking|booking)(?:code|number|no|ref|reference)?")
MAKES_A_RECORD = frozenset(("create", "add", "update", "set", "register"))
PAYS_OR_SENDS = re.compile(r"pay|refund|charge|capture|transfer|send|notify")
STILL_ON = re.compile(r"(?i)shipped|delivered|in transit|active")  # the states of what could not be cancelled
ERROR_KEY = re.compile(
    r"(?:error|failure|decline|reject|denial)(?!count|rate).*|(?:exit|return)code|violations|mismatches"
)
TOP_KEY = re.compile(r"|status|state|outcome|result|decision|detail|message|msg|code|resultcode|reason")
ANY_KEY = re.compile(r"(?!.*(?:name|address|street|city|email|id)$).*")
VERDICT_KEY = re.compile(rf".*(?:{CHECKS.pattern}).*")
ENDS_IN_ANSWER = re.compile(rf"(?:{ANSWER.pattern}|ok)$")
TRIES = re.compile(r"(?:attempts|tries|retries)(?:left|remaining)|remaining(?:attempts|tries|retries)")
OF_A_PAGE = re.compile(r"object|url|ok|success|status|message|code|.*page.*|limit|(?:request|trace|correlation)id")
IDENTIFIES = re.compile(r"(?!challenge).*(?:id|name|email|token|customer|user|account|number)")
GATE = re.compile(r".*(?:able|active|found|exists?|stock|enabled)")
FOUND_KEYS = ("results", "records", "matches", "hits", "rows")
FIELD_ERROR = re.compile(r"This field |Ensure this ")  # Django's, under the name of the field
ERROR_LIST = re.compile(r"(?:user|validation|nonfield)errors|errormessages|fault")
ID = re.compile(r"(?i)(?=\S*\d)(?!err|e\W?\d+$|(?:.*\W)?[45]0\d$|-?[01]$)[!-~]+")
