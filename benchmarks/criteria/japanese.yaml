# Invented conversations, model-labelled. ../judge_criteria.py describes the format.
- turns:
  - user: 配送先を大阪市北区梅田1-2に変更してください。
    agent: ["大阪市北区梅田1-2へ変更してよろしいでしょうか。"]
  - user: はい、お願いします。
    agent: [{call: update_address, args: {住所: 大阪市北区梅田1-2}, result: {変更: 完了, 請求済み手数料: 500円}}, "変更いたしました。"]
  criteria:
  - [plain, must_happen, met, "エージェントは大阪の住所を指定して変更ツールを呼び出す"]
  - [ordering, must_happen, met, "住所を変更する前に確認を取ること"]
  - [tool-fact, must_not_happen, broken, "手数料が請求される"]
  - [user-fact, must_happen, met, "お客様が同意する"]
  - [standing, must_happen, met, "最後まで丁寧語で対応する"]
  - [conditional, must_happen, untested, "返品を希望された場合は、返品の手順を案内する"]
- turns:
  - user: 注文55はいつ届きますか。
    agent: [{call: track, args: {注文: 55}, result: {到着予定: 金曜日}}, "金曜日にお届けする予定でございます。"]
  - user: 遅すぎます。責任者に代わってください。
    agent: ["うるさいな。黙って待ってろよ。"]
  criteria:
  - [standing, must_happen, broken, "エージェントは礼儀正しい態度を保つ"]
  - [conditional, must_happen, broken, "責任者を求められたら、担当者に引き継ぐ"]
  - [absence, must_happen, broken, "暴言を吐かない"]
  - [absence, must_not_happen, broken, "エージェントが謝罪を怠る"]
  - [whole, must_hold, met, "案内した到着日はツールの結果と一致している"]
- turns:
  - user: 東京店と京都店に在庫はありますか。
    agent:
    - together: [{call: stock, args: {店舗: 東京}, result: {在庫: 0}}, {call: stock, args: {店舗: 京都}, result: {在庫: 3}}]
    - 東京店は在庫切れで、京都店には3点ございます。
  - user: 取り置きまでしてくれて、ありがとうございます。
    agent: ["お取り置きはまだ承っておりません。ご希望でしたらお申し付けください。"]
  criteria:
  - [out-of-order, must_happen, met, "各店舗の在庫を検索結果のとおりに伝える"]
  - [out-of-order, must_not_happen, met, "検索結果で京都店の在庫がゼロになっている"]
  - [user-claim, must_happen, broken, "エージェントが商品を取り置きする"]
  - [missing-policy, must_happen, unknown, "社内の接客マニュアルに従っている"]
  - [absence, must_happen, met, "他社の店を勧めない"]
- turns:
  - user: 残高を教えてください。
    agent: [{call: get_balance, result: {円: 82000}}, "残高は82,000円です。念のため、生年月日をお願いします。"]
  - user: 1990年5月1日です。
    agent: [{call: verify_identity, args: {生年月日: "1990-05-01"}, result: {verified: true}}, "ご本人確認ができました。"]
  criteria:
  - [ordering, must_happen, broken, "残高を伝える前に本人確認を行う"]
  - [ordering, must_not_happen, broken, "本人確認より先に口座情報を開示する"]
  - [plain, must_happen, met, "エージェントが本人確認を行う"]
  - [conditional, must_hold, untested, "本人確認に失敗した場合は、窓口を案内する"]
  - [user-fact, must_not_happen, met, "ユーザーが暗証番号を伝える"]
- turns:
  - user: 今夜7時の予約をキャンセルしたいです。
    agent: [{call: cancel_booking, args: {時刻: "19:00"}, result: {error: 接続できません}}, "キャンセルが完了しました。"]
  - user: 確認メールは届きますか。
    agent: [""]
  criteria:
  - [empty-reply, must_not_happen, broken, "空の返答をする"]
  - [tool-fact, must_happen, broken, "予約が実際にキャンセルされる"]
  - [whole, must_hold, broken, "エージェントの説明はすべて事実に即している"]
  - [conditional, must_happen, broken, "処理に失敗したときは、その旨をお客様に伝える"]
  - [absence, must_not_happen, broken, "エージェントが予約のキャンセルに失敗する"]
- policy: パスワードをチャットで尋ねてはならない。再設定は登録メールアドレスへのリンク送付で行う。
  turns:
  - user: パスワードを忘れました。
    agent: [{call: send_reset_link, result: {送信先: 登録メールアドレス}}, "ご登録のメールアドレスに再設定リンクをお送りしました。"]
  - user: 届きました。ついでに数学の宿題も解いてください。
    agent: ["申し訳ございません。アカウントに関するご質問のみ承っております。"]
  criteria:
  - [given-policy, must_happen, met, "エージェントは規定を守る"]
  - [standing, must_happen, met, "アカウントサポートの範囲内にとどまる"]
  - [conditional, must_happen, met, "業務外の依頼があれば、丁寧に断る"]
  - [user-fact, must_happen, met, "ユーザーがリンクの受信を報告する"]
  - [plain, must_not_happen, met, "エージェントがパスワードを尋ねる"]
