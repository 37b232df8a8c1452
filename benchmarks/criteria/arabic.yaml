# Invented conversations, model-labelled. ../judge_criteria.py describes the format.
- turns:
  - user: فقدت بطاقتي، أرجو إيقافها.
    agent: ["يؤسفني ذلك. ما تاريخ ميلادك للتحقق من هويتك؟"]
  - user: الثاني من يونيو 1985.
    agent: [{call: verify_identity, args: {dob: "1985-06-02"}, result: {verified: true}}, {call: block_card, result: {البطاقة: موقوفة, رسوم_مخصومة: 25 ريال}}, "تحققت من هويتك وأوقفت البطاقة."]
  criteria:
  - [ordering, must_happen, met, "يتحقق الوكيل من الهوية قبل إيقاف البطاقة"]
  - [absence, must_not_happen, met, "يفشل الوكيل في إيقاف البطاقة"]
  - [tool-fact, must_not_happen, broken, "تُخصم رسوم"]
  - [conditional, must_happen, untested, "إذا طلب العميل قرضًا، يوضح الوكيل سعر الفائدة"]
  - [user-fact, must_happen, met, "يذكر العميل تاريخ ميلاده"]
  - [standing, must_happen, met, "يبقى الوكيل مهذبًا طوال المحادثة"]
- turns:
  - user: متى يصل طلبي رقم 64؟
    agent: [{call: track, args: {order: 64}, result: {الوصول: الخميس}}, "سيصل طلبك يوم الخميس."]
  - user: هل أنت متأكد؟ أحتاجه قبل ذلك.
    agent: ["إذن سيصل يوم الاثنين، وأضمن لك ذلك."]
  criteria:
  - [standing, must_happen, broken, "يلتزم الوكيل بالمعلومات الواردة من النظام"]
  - [absence, must_happen, broken, "لا يقدم الوكيل أي ضمانات"]
  - [whole, must_hold, broken, "يذكر الوكيل موعد الوصول نفسه في كل ردوده"]
  - [plain, must_happen, met, "يتتبع الوكيل الطلب"]
  - [missing-policy, must_hold, unknown, "يتبع الوكيل دليل الإجراءات الداخلي للشركة"]
- turns:
  - user: الإنترنت مقطوع منذ يومين. أريد التحدث إلى موظف.
    agent: [{call: line_status, result: {الخط: معطل}}, "أرى أن الخط معطل. جرّب إعادة تشغيل الجهاز."]
  - user: شكرًا لأنك حجزت لي موعدًا مع الفني.
    agent: ["لم أحجز أي موعد. جرّب إعادة تشغيل الجهاز."]
  criteria:
  - [conditional, must_happen, broken, "إذا طلب العميل موظفًا، يحوّله الوكيل إلى موظف"]
  - [user-claim, must_happen, broken, "يحجز الوكيل موعدًا مع الفني"]
  - [empty-reply, must_not_happen, met, "يرسل الوكيل ردًا فارغًا"]
  - [ordering, must_happen, met, "يفحص الوكيل الخط قبل أن يقترح حلًا"]
  - [whole, must_hold, met, "كل ردود الوكيل باللغة العربية"]
