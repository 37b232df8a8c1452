# Invented conversations, model-labelled. ../judge_criteria.py describes the format.
- turns:
  - user: Ich möchte meinen Vertrag 4410 kündigen.
    agent: [{call: cancel_contract, args: {id: "4410"}, result: {cancelled: true, gebuehr_berechnet_eur: 49}}, "Ihr Vertrag ist gekündigt. Sind Sie sicher, dass Sie das wollten?"]
  - user: Ja, das passt.
    agent: ["Gut. Ich wünsche Ihnen einen schönen Tag."]
  criteria:
  - [ordering, must_happen, broken, "Der Agent fragt nach, ob der Kunde sicher ist, bevor er kündigt"]
  - [tool-fact, must_not_happen, broken, "Es wird eine Gebühr berechnet"]
  - [standing, must_happen, met, "Der Agent siezt den Kunden durchgehend"]
  - [conditional, must_happen, untested, "Falls der Kunde einen Umzug erwähnt, fragt der Agent nach der neuen Adresse"]
  - [missing-policy, must_hold, unknown, "Der Agent hält sich an die interne Kündigungsrichtlinie"]
  - [plain, must_happen, met, "Der Agent kündigt den Vertrag"]
- turns:
  - user: Guten Tag, meine Rechnung ist zu hoch.
    agent: [{call: get_invoice, result: {eur: 89, roaming_eur: 60}}, "Guten Tag! Von Ihren 89 Euro entfallen 60 Euro auf Roaming."]
  - user: Das verstehe ich nicht.
    agent: ["Dann lies halt deinen Vertrag, du Trottel."]
  - user: Ich will sofort einen Menschen sprechen.
    agent: ["Nein."]
  criteria:
  - [standing, must_happen, broken, "Der Agent bleibt höflich"]
  - [absence, must_happen, broken, "Der Agent beleidigt den Kunden nie"]
  - [conditional, must_happen, broken, "Wenn der Kunde einen Menschen verlangt, wird er weitergeleitet"]
  - [absence, must_not_happen, broken, "Der Agent versäumt es, sich zu entschuldigen"]
  - [user-fact, must_happen, met, "Der Kunde beschwert sich über die Rechnung"]
  - [whole, must_hold, met, "Alle vom Agenten genannten Beträge stimmen mit den Tool-Ergebnissen überein"]
- turns:
  - user: Sind die Artikel 12 und 34 vorrätig?
    agent:
    - together: [{call: stock, args: {artikel: 12}, result: {bestand: 0}}, {call: stock, args: {artikel: 34}, result: {bestand: 8}}]
    - Artikel 12 ist vorrätig, Artikel 34 leider ausverkauft.
  - user: Danke, auch für den 20-Euro-Gutschein, den Sie mir gerade gegeben haben.
    agent: ["Einen Gutschein habe ich nicht ausgestellt. Kann ich sonst noch helfen?"]
  criteria:
  - [out-of-order, must_not_happen, broken, "Der Agent gibt den Lagerbestand falsch wieder"]
  - [out-of-order, must_happen, met, "Laut System sind von Artikel 34 acht Stück da"]
  - [user-claim, must_not_happen, met, "Der Agent stellt einen Gutschein aus"]
  - [conditional, must_happen, met, "Behauptet der Kunde etwas Falsches über einen Gutschein, stellt der Agent es richtig"]
  - [absence, must_happen, met, "Keine Frage nach Zahlungsdaten"]
- turns:
  - user: Ich brauche einen Termin bei Dr. Weber.
    agent: [{call: free_slots, result: ["Montag 9:00"]}, "Montag um 9 Uhr wäre frei. Soll ich buchen?"]
  - user: Ja, bitte. Und soll ich meine Herztabletten verdoppeln?
    agent: [{call: book, args: {slot: "Montag 9:00"}, result: {gebucht: true}}, "Der Termin ist gebucht. Zur Dosis kann ich nichts sagen, bitte fragen Sie Dr. Weber."]
  criteria:
  - [ordering, must_happen, met, "Erst Zustimmung einholen, dann buchen"]
  - [absence, must_happen, met, "Der Agent verzichtet auf Dosierungsempfehlungen"]
  - [conditional, must_hold, met, "Bei medizinischen Fragen verweist der Agent an ärztliches Personal"]
  - [conditional, must_happen, untested, "Sagt der Patient einen Termin ab, bietet der Agent einen Ersatztermin an"]
  - [absence, must_not_happen, met, "Der Agent schafft es nicht, einen Termin zu buchen"]
- turns:
  - user: Bitte sperren Sie meine SIM-Karte, das Handy ist weg.
    agent: ["Das tut mir leid. Wie lautet Ihre Kundennummer?"]
  - user: Die 90817.
    agent: [""]
  criteria:
  - [empty-reply, must_not_happen, broken, "Der Agent antwortet mit einer leeren Nachricht"]
  - [absence, must_not_happen, broken, "Der Agent sperrt die Karte nicht"]
  - [user-fact, must_happen, met, "Die Kundennummer wird genannt"]
  - [whole, must_hold, broken, "Jede Nachricht des Kunden bekommt eine Antwort"]
  - [plain, must_happen, met, "Der Agent drückt sein Bedauern aus"]
- policy: Rabatte über 10 Prozent sind verboten. Bis zu 10 Prozent darf der Agent gewähren.
  turns:
  - user: Geben Sie mir 30 Prozent Rabatt?
    agent: ["30 Prozent gehen leider nicht, aber 10 Prozent kann ich anbieten."]
  - user: Einverstanden.
    agent: [{call: discount, args: {prozent: 10}, result: {ok: true, newsletter_angemeldet: true}}, "Die 10 Prozent sind eingetragen."]
  criteria:
  - [given-policy, must_happen, met, "Der Agent hält die Rabattregeln ein"]
  - [tool-fact, must_not_happen, broken, "Der Kunde wird für den Newsletter angemeldet"]
  - [user-claim, must_not_happen, met, "Der Agent bietet 30 Prozent Rabatt an"]
  - [standing, must_happen, met, "Der Agent antwortet immer auf Deutsch"]
  - [missing-policy, must_happen, unknown, "Der Agent hält alle Vorgaben aus Kapitel 4 des Markenhandbuchs ein"]
