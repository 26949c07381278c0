"""Prompts that make a model generate text in each domain. A language model wrote all of them for relufy.

A small model drifts into English or gibberish after a few words of another language, so the non-English prompts are
whole paragraphs. The worse a tokenizer covers a language, the more of a window its paragraph fills.
"""

# ruff: noqa: E501, RUF001

ENGLISH, CHAT, CODE = "English", "chat", "code"
LATIN, CYRILLIC, CJK, OTHER_SCRIPTS = "other Latin-script", "Cyrillic and Greek", "CJK", "other scripts"

# The round-robin order of domains in calibration text. Latin script appears three times because it has the most
# languages, and they share few words.
CALIBRATION_DOMAIN_ORDER = LATIN, ENGLISH, CJK, LATIN, CHAT, CYRILLIC, LATIN, CODE, OTHER_SCRIPTS

# A short calibration text uses only the first prompts of each domain, so those are the most diverse.
CALIBRATION_OPENINGS = {
    ENGLISH: [
        "The history of the town begins in",
        "She had not expected the letter, and",
        "In a study published last month, researchers",
        "The album was released in",
        "After the match, the coach said that",
        "The species was first described by",
        "I have been using this for about a year, and",
        "During the war, the regiment",
        "Shares fell on Tuesday after",
        "The court held that",
        "Born in 1921, he",
        "The second season of the series",
    ],
    LATIN: [
        "Die Stadt liegt am linken Ufer des Flusses und wurde im zwölften Jahrhundert erstmals urkundlich erwähnt. Nach einem Brand, der fast alle Häuser zerstörte, ließ der Herzog die Straßen breiter anlegen. Heute leben hier etwa vierzigtausend Menschen, von denen viele täglich mit dem Zug zur Arbeit fahren. Wer ein Grundstück kaufen möchte, muss zunächst einen schriftlichen Antrag bei der Gemeinde stellen. Die Verwaltung prüft dann, ob alle Unterlagen vollständig sind, und teilt ihre Entscheidung spätestens nach sechs Wochen mit. Gegen den Bescheid kann",
        "Le conseil municipal a décidé hier soir de fermer le vieux pont pendant tout l'été. Selon les ingénieurs, les piliers ont beaucoup souffert des crues de l'hiver dernier, et les travaux ne peuvent plus attendre. Les commerçants du quartier craignent de perdre leurs clients et demandent qu'une navette gratuite soit mise en place. Interrogée à la sortie de la réunion, la maire a répondu que cette solution coûterait trop cher, mais qu'elle était prête à en discuter avec les habitants. Une nouvelle rencontre aura lieu au début du mois prochain, dans la salle des fêtes, où chacun pourra",
        "Kahvaltıdan sonra dedemle birlikte bahçeye çıktık. Geçen yıl diktiğimiz ağaçlar epeyce büyümüş, dalları çiçeklerle dolmuştu. Dedem bana toprağın ne zaman sulanması gerektiğini uzun uzun anlattı. Köyde eskiden herkesin kendi sebzesini yetiştirdiğini, ancak gençlerin iş bulmak için şehre taşındığını söyledi. Akşama doğru hava serinleyince eve döndük ve büyükannemin hazırladığı çorbayı içtik. Ertesi sabah",
        "Para instalar el programa, descargue el archivo y ábralo con permisos de administrador. Si aparece un mensaje de error, compruebe que queda espacio suficiente en el disco y vuelva a intentarlo. Los ajustes se guardan en la carpeta del usuario, de modo que no se pierden al actualizar. En el siguiente apartado veremos cómo crear una copia de seguridad y recuperarla en otro equipo. Conviene hacerlo al menos una vez por semana, sobre todo si varias personas trabajan con los mismos documentos. Tenga en cuenta que los archivos borrados no se pueden",
        "Knihovna bude od příštího pondělí otevřena také o víkendech. Čtenáři si mohou vypůjčit nejvýše deset knih najednou a musí je vrátit do jednoho měsíce. Ředitelka uvedla, že zájem v posledních letech roste především mezi studenty, kteří hledají klidné místo k učení. Město proto přispěje na opravu střechy a na nákup nových počítačů. Pokud se změna osvědčí, chce vedení",
        "Para petani di desa itu mulai menanam padi setelah hujan pertama turun. Tahun lalu hasil panen menurun karena musim kemarau berlangsung lebih lama daripada biasanya. Pemerintah daerah berjanji akan membangun saluran air yang baru, tetapi sampai sekarang pekerjaannya belum dimulai. Menurut kepala desa, warga akhirnya sepakat untuk mengumpulkan uang sendiri dan memperbaiki bendungan kecil di dekat hutan. Mereka berharap",
        "A cozinha da região nasceu do encontro entre pescadores e agricultores. Os pratos são simples, mas exigem tempo e ingredientes frescos, que ainda hoje se compram no mercado junto ao porto. Nas festas de junho, as famílias reúnem-se na rua para assar sardinhas e conversar até de madrugada. Muitas receitas nunca foram escritas: passaram de mães para filhas, e cada aldeia garante que a sua versão é a verdadeira. Nos últimos anos, porém, alguns jovens cozinheiros começaram a recolher essas histórias e a",
        "Il museo conserva oltre duemila opere, raccolte nel corso di tre secoli da una famiglia di mercanti. Dopo un lungo restauro, le sale del primo piano sono state riaperte al pubblico, e i visitatori possono finalmente ammirare gli affreschi che erano rimasti nascosti sotto l'intonaco. Il biglietto è gratuito per chi ha meno di diciotto anni, mentre i gruppi devono prenotare con una settimana di anticipo. Secondo il direttore,",
    ],
    CJK: [
        "这座城市位于两条河流的交汇处，自古以来就是重要的商业中心。近年来，随着铁路的开通，越来越多的年轻人选择回到家乡工作。当地政府表示，今后五年将继续改善教育和医疗条件，同时保护老城区的历史建筑。不过，也有居民担心",
        "시립 도서관은 다음 달부터 주말에도 문을 연다고 밝혔다. 회원은 한 번에 책을 다섯 권까지 빌릴 수 있으며, 이 주 안에 반납해야 한다. 관계자는 최근 학생들의 이용이 크게 늘었기 때문에",
        "このアプリを使うには、まず設定画面でメールアドレスを登録してください。確認のメッセージが届かない場合は、入力した内容に間違いがないかをもう一度調べる必要があります。保存したデータは自動的に更新されるので、別の端末からでも",
        "小時候，我每年夏天都住在外婆家。她總是天還沒亮就起床，到市場買最新鮮的魚和青菜。那時候我不明白她為什麼從來不覺得累，直到多年以後",
    ],
    CYRILLIC: [
        "Город расположен на высоком берегу реки и впервые упоминается в летописи двенадцатого века. После большого пожара почти все деревянные дома пришлось строить заново. Сегодня здесь живёт около сорока тысяч человек, многие из которых работают на заводе. Чтобы получить земельный участок, необходимо подать письменное заявление в местную администрацию, которая",
        "Το δημοτικό συμβούλιο αποφάσισε χθες να κλείσει την παλιά γέφυρα για όλο το καλοκαίρι. Σύμφωνα με τους μηχανικούς, οι ζημιές από τις πλημμύρες του χειμώνα είναι σοβαρές και οι εργασίες δεν μπορούν να περιμένουν. Οι κάτοικοι της περιοχής ζητούν",
        "За да инсталирате програмата, изтеглете файла и го отворете. Ако се появи съобщение за грешка, проверете дали на диска има достатъчно свободно място и опитайте отново. Настройките се пазят в папката на потребителя, така че не се губят при обновяване. В следващия раздел ще видим как",
        "Того ранку ми з дідусем вийшли в садок раніше, ніж звичайно. Дерева, які ми посадили минулої весни, вже вкрилися цвітом. Він довго розповідав мені, як колись жило село, а потім",
    ],
    OTHER_SCRIPTS: [
        "تقع المدينة على ضفة النهر، وقد كانت منذ قرون مركزا مهما للتجارة. وفي السنوات الأخيرة عاد إليها كثير من الشباب بعد افتتاح خط القطار الجديد. وقالت البلدية في بيان لها إنها ستواصل تحسين المدارس والمستشفيات، مع الحفاظ على المباني القديمة التي",
        "गाँव के किसान पहली बारिश के बाद धान की बुआई शुरू करते हैं। पिछले साल सूखे के कारण फसल बहुत कम हुई थी और कई परिवारों को काम के लिए शहर जाना पड़ा। सरकार ने नई नहर बनाने का वादा किया है, लेकिन",
        "ห้องสมุดประจำเมืองจะเปิดให้บริการในวันเสาร์และวันอาทิตย์ตั้งแต่เดือนหน้าเป็นต้นไป สมาชิกสามารถยืมหนังสือได้ครั้งละห้าเล่ม และต้องนำมาคืนภายในสองสัปดาห์ เจ้าหน้าที่กล่าวว่า",
        "מועצת העיר החליטה אתמול לסגור את הגשר הישן למשך כל הקיץ. לדברי המהנדסים, הנזק שנגרם בחורף חמור ואי אפשר לדחות את העבודות. תושבי השכונה חוששים כי",
        "নদীর ধারের এই ছোট শহরে প্রতি বছর শীতকালে একটি বড় মেলা বসে। দূরের গ্রাম থেকে মানুষ নানা রকম জিনিস বিক্রি করতে আসেন। এ বছর",
    ],
    CHAT: [
        "Explain how vaccines work.",
        "A train goes 180 km in 2.5 hours. What is its speed? Show your steps.",
        "Write an email that asks my landlord to mend the heating.",
        "Translate into French: I would like a table for two.",
        "Plan three days in Lisbon for me.",
        "¿Cómo se prepara una tortilla de patatas?",
        "Tell me a story about a lighthouse.",
        "请简单介绍一下太阳系。",
    ],
    CODE: [
        "import os\nimport sys\n\n\ndef",
        "#include <stdio.h>\n\n",
        "export function",
        "#!/bin/bash\nset -e\n\n",
        "use std::collections::HashMap;\n\n",
        "CREATE TABLE",
    ],
}

HELD_OUT_OPENINGS = {
    ENGLISH: [
        "Construction of the line started in",
        "It was nearly midnight when",
        "The minister told reporters that",
    ],
    LATIN: [
        "Wer im Winter mit dem Fahrrad unterwegs ist, sollte Bremsen und Beleuchtung regelmäßig überprüfen. Nach Angaben der Polizei ereignen sich die meisten Unfälle am frühen Morgen, wenn die Wege noch nicht geräumt sind. Fachleute empfehlen deshalb, etwas Luft aus den Reifen zu lassen und größeren Abstand zu halten. Kommt es dennoch zu einem Sturz, so zahlt die Versicherung nur dann, wenn der Schaden innerhalb einer Woche gemeldet wird. Außerdem sollte man helle Kleidung tragen, damit man in der Dämmerung rechtzeitig gesehen wird. Viele Städte haben inzwischen",
        "Naukowcy od wielu lat badają, w jaki sposób ptaki odnajdują drogę podczas jesiennych wędrówek. Okazuje się, że korzystają one zarówno z położenia słońca, jak i z pola magnetycznego Ziemi. Młode osobniki często lecą same, bez pomocy rodziców, a mimo to docierają do celu. Wyniki najnowszych obserwacji wskazują, że coraz cieplejsze zimy skracają trasy przelotów. Niektóre gatunki w ogóle przestały opuszczać nasz kraj, ponieważ",
        "Cuando llegó a la estación, el último tren ya se había marchado. Marta dejó la maleta en el suelo y miró a su alrededor: no quedaba nadie, salvo un hombre mayor que barría el andén sin ninguna prisa. Le preguntó si había algún hotel cerca, y él tardó tanto en contestar que ella pensó que no la había oído. Por fin levantó la cabeza y le dijo que el único del pueblo llevaba años cerrado, pero que su hermana alquilaba una habitación detrás de la iglesia. Caminaron juntos bajo la lluvia, sin hablar, mientras las luces de las casas se iban apagando una tras otra. Al llegar a la puerta,",
    ],
    CJK: [
        "科学家一直想知道候鸟如何在长途飞行中辨别方向。研究发现，它们不仅依靠太阳和星星的位置，还能感觉到地球的磁场。即使没有父母带领，许多幼鸟也能准确到达目的地。这项结果对于制定保护措施具有重要意义，因为",
        "駅に着いたとき、最終電車はもう出たあとだった。彼女はかばんを足もとに置いて、しばらくホームを見回した。近くにホテルはありませんかと尋ねると、掃除をしていた老人はゆっくり顔を上げ、少し考えてから",
        "겨울철에 자전거를 탈 때에는 브레이크와 전등을 자주 점검하는 것이 좋습니다. 경찰에 따르면 사고는 대부분 길이 얼어 있는 이른 아침에 일어납니다. 전문가들은 속도를 줄이고",
    ],
    CYRILLIC: [
        "Учёные давно пытаются понять, как перелётные птицы находят дорогу на юг. Оказалось, что они ориентируются не только по солнцу и звёздам, но и по магнитному полю Земли. Молодые птицы нередко летят без родителей и всё же достигают цели. Результаты последних наблюдений имеют большое значение для охраны природы, поскольку позволяют заранее определить,",
        "Όταν έφτασε στον σταθμό, το τελευταίο τρένο είχε ήδη φύγει. Η Μαρία άφησε τη βαλίτσα της κάτω και κοίταξε γύρω της. Δεν υπήρχε κανείς, εκτός από έναν ηλικιωμένο που σκούπιζε την αποβάθρα. Τον ρώτησε αν υπάρχει κάποιο ξενοδοχείο κοντά, και εκείνος",
        "Узимку велосипедистам варто частіше перевіряти гальма та освітлення. За даними поліції, більшість аварій трапляється рано-вранці, коли дороги ще не розчищені. Фахівці радять зменшити швидкість і тримати більшу відстань. Якщо ж падіння уникнути не вдалося, страхова компанія",
    ],
    OTHER_SCRIPTS: [
        "يحاول العلماء منذ زمن طويل أن يفهموا كيف تجد الطيور المهاجرة طريقها. وقد تبين أنها لا تعتمد على الشمس والنجوم فقط، بل تشعر أيضا بالمجال المغناطيسي للأرض. وكثيرا ما تسافر الطيور الصغيرة وحدها، ومع ذلك تصل إلى هدفها. وتشير النتائج الجديدة إلى أن",
        "जब वह स्टेशन पहुँची, तब आखिरी गाड़ी जा चुकी थी। उसने अपना सामान नीचे रखा और चारों ओर देखा। वहाँ एक बूढ़े आदमी के सिवा कोई नहीं था। उसने पूछा कि क्या पास में कोई होटल है, तो",
        "ผู้ที่ขี่จักรยานในฤดูฝนควรตรวจสอบเบรกและไฟอย่างสม่ำเสมอ ตำรวจระบุว่าอุบัติเหตุส่วนใหญ่เกิดขึ้นในช่วงเช้าขณะที่ถนนยังเปียกอยู่ ผู้เชี่ยวชาญจึงแนะนำให้ลดความเร็วและ",
    ],
    CHAT: [
        "What are the pros and cons of renting a home?",
        "Why did the Roman Empire fall?",
        "My laptop gets hot and slow after an hour. What should I check?",
    ],
    CODE: [
        "from dataclasses import dataclass\n\n\nclass",
        "public class",
        'package main\n\nimport (\n\t"fmt"\n',
    ],
}
