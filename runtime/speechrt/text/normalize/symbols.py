"""The names of units, currencies and operators in each language that has rules."""

from __future__ import annotations

from typing import NamedTuple


class Names(NamedTuple):
    """What a symbol is called. In English "(s)" marks the plural's ending. An empty name leaves the symbol as it is."""

    en: str
    zh: str = ""
    ja: str = ""


def _table(rows: str) -> dict[str, Names]:
    """Reads rows of the form "symbols | English | Chinese | Japanese"."""
    cells = [[cell.strip() for cell in row.split("|")] for row in rows.strip().splitlines()]
    return {symbol: Names(*names) for symbols, *names in cells for symbol in symbols.split()}


UNITS = _table("""
    % | percent | % | パーセント
    ‰ | per mille | ‰ | パーミル
    ° º | degree(s) | 度 | 度
    °C ºC ℃ | degree(s) Celsius | 摄氏度 | 度
    °F ºF ℉ | degree(s) Fahrenheit | 华氏度 | 度
    km KM | kilometer(s) | 公里 | キロメートル
    m | meter(s) | 米 | メートル
    cm | centimeter(s) | 厘米 | センチメートル
    mm | millimeter(s) | 毫米 | ミリメートル
    µm μm | micrometer(s) | 微米 | マイクロメートル
    nm | nanometer(s) | 纳米 | ナノメートル
    mi | mile(s) | 英里 | マイル
    yd yds | yard(s) | 码 | ヤード
    ft | f(oot/eet) | 英尺 | フィート
    km² km2 | square kilometer(s) | 平方千米 | 平方キロメートル
    m² m2 ㎡ | square meter(s) | 平方米 | 平方メートル
    cm² cm2 | square centimeter(s) | 平方厘米 | 平方センチメートル
    ft² sqft | square f(oot/eet) | 平方英尺 | 平方フィート
    km³ | cubic kilometer(s) | 立方千米 | 立方キロメートル
    m³ m3 | cubic meter(s) | 立方米 | 立方メートル
    cm³ cc | cubic centimeter(s) | 立方厘米 | 立方センチメートル
    ha | hectare(s) | 公顷 | ヘクタール
    L l | liter(s) | 升 | リットル
    ml mL | milliliter(s) | 毫升 | ミリリットル
    dl dL | deciliter(s) | 分升 | デシリットル
    gal | gallon(s) | 加仑 | ガロン
    tsp | teaspoon(s)
    tbsp Tbsp | tablespoon(s)
    kg KG Kg kgs | kilogram(s) | 千克 | キログラム
    g | gram(s) | 克 | グラム
    mg | milligram(s) | 毫克 | ミリグラム
    µg μg mcg | microgram(s) | 微克 | マイクログラム
    lb lbs | pound(s) | 磅 | ポンド
    oz | ounce(s) | 盎司 | オンス
    yr yrs | year(s)
    mo mos | month(s)
    wk wks | week(s)
    h hr hrs | hour(s) | 小时 | 時間
    min mins | minute(s) | 分钟 | 分
    s sec secs | second(s) | 秒 | 秒
    ms | millisecond(s) | 毫秒 | ミリ秒
    µs μs | microsecond(s) | 微秒 | マイクロ秒
    ns | nanosecond(s) | 纳秒 | ナノ秒
    mph MPH | mile(s) per hour
    kph kmh | kilometer(s) per hour
    mpg | mile(s) per gallon
    rpm | revolution(s) per minute
    bpm | beat(s) per minute
    fps | frame(s) per second
    Hz | hertz | 赫兹 | ヘルツ
    kHz | kilohertz | 千赫 | キロヘルツ
    MHz | megahertz | 兆赫 | メガヘルツ
    GHz | gigahertz | | ギガヘルツ
    dB | decibel(s) | 分贝 | デシベル
    V | volt(s) | 伏 | ボルト
    W | watt(s) | 瓦 | ワット
    kW | kilowatt(s) | 千瓦 | キロワット
    MW | megawatt(s) | 兆瓦 | メガワット
    GW | gigawatt(s) | 吉瓦 | ギガワット
    kWh | kilowatt hour(s) | 千瓦时 | キロワット時
    mA | milliamp(s) | 毫安 | ミリアンペア
    mAh | milliamp hour(s) | 毫安时 | ミリアンペアアワー
    Ω | ohm(s) | 欧姆 | オーム
    hp | horsepower | 马力 | 馬力
    kcal | kilocalorie(s) | 千卡 | キロカロリー
    hPa | hectopascal(s) | 百帕 | ヘクトパスカル
    mmHg | millimeter(s) of mercury | 毫米汞柱 | 水銀柱ミリメートル
    KB kB | kilobyte(s) | | キロバイト
    MB | megabyte(s) | | メガバイト
    GB | gigabyte(s) | | ギガバイト
    TB | terabyte(s) | | テラバイト
    kbps Kbps | kilobit(s) per second
    Mbps mbps | megabit(s) per second
    Gbps gbps | gigabit(s) per second
    px | pixel(s) | 像素 | ピクセル
""")

#: After a comma, an English name gives the currency's hundredth.
CURRENCIES = _table("""
    $ | dollar(s), cent(s) | 美元 | ドル
    US$ USD | US dollar(s), cent(s) | 美元 | アメリカドル
    A$ AU$ AUD | Australian dollar(s), cent(s) | 澳元 | オーストラリアドル
    C$ CA$ CAD | Canadian dollar(s), cent(s) | 加元 | カナダドル
    NZ$ NZD | New Zealand dollar(s), cent(s) | 新西兰元 | ニュージーランドドル
    HK$ HKD | Hong Kong dollar(s), cent(s) | 港元 | 香港ドル
    S$ SGD | Singapore dollar(s), cent(s) | 新加坡元 | シンガポールドル
    NT$ TWD | Taiwan dollar(s), cent(s) | 新台币 | 台湾ドル
    MX$ MXN | Mexican peso(s), centavo(s) | 墨西哥比索 | メキシコペソ
    R$ BRL | rea(l/is), centavo(s) | 雷亚尔 | レアル
    € EUR | euro(s), cent(s) | 欧元 | ユーロ
    £ GBP | pound(s), pen(ny/ce) | 英镑 | ポンド
    ¥ | yen | 元 | 円
    JPY | yen | 日元 | 円
    CNY RMB CN¥ | yuan | 人民币 | 人民元
    ₹ INR Rs Rs. | rupee(s), pais(a/e) | 卢比 | ルピー
    ₩ KRW | won | 韩元 | ウォン
    ₽ RUB | ruble(s), kopeck(s) | 卢布 | ルーブル
    CHF | Swiss franc(s), centime(s) | 瑞士法郎 | スイスフラン
    ₺ | lira | 里拉 | リラ
    ₱ | peso(s), centavo(s) | 比索 | ペソ
    ₪ | shekel(s) | 谢克尔 | シェケル
    ₫ | dong | 越南盾 | ドン
    ฿ | baht | 泰铢 | バーツ
    ₦ | naira | 奈拉 | ナイラ
    ₴ | hryvnia(s) | 格里夫纳 | フリヴニャ
    ₿ | bitcoin | 比特币 | ビットコイン
    ¢ | cent(s) | 美分 | セント
""")

OPERATORS = _table("""
    + | plus | 加 | プラス
    − | minus | 减 | マイナス
    × * | times | 乘 | かける
    ÷ | divided by | 除以 | わる
    = == | equals | 等于 | イコール
    ≠ != | does not equal | 不等于 | ノットイコール
    < | less than | 小于 | 小なり
    > | greater than | 大于 | 大なり
    ≤ <= | less than or equal to | 小于等于 | 小なりイコール
    ≥ >= | greater than or equal to | 大于等于 | 大なりイコール
    ± +/- | plus or minus | 正负 | プラスマイナス
    ≈ | about | 约 | 約
    √ | the square root of | 根号 | ルート
""")
