import pytest

from tests.helpers.text import spoken, table

MONEY = table("""
    $1,000 => one thousand dollars
    $1 or $0.01 => one dollar or one cent
    $2.5 => two dollars and fifty cents
    $0.00 => zero dollars
    $1.234 => one point two three four dollars
    £2.01 and £0.30 => two pounds and one penny and thirty pence
    $1.2M, €3bn and $40k => one point two million dollars, three billion euros and forty thousand dollars
    $5-10 million => five to ten million dollars
    $20–$30 => twenty dollars to thirty dollars
    a $5 bill => a five dollar bill
    −$3 and $-4 => minus three dollars and minus four dollars
    20€, 15 USD, ¥800, 75¢ => twenty euros, fifteen US dollars, eight hundred yen, seventy five cents
    C$9/yr => nine Canadian dollars per year
    $12/user/month => twelve dollars per user per month
    $50 000 => fifty thousand dollars
    ₹1,00,000 => one hundred thousand rupees
""")
YEARS_AND_COUNTS = table("""
    born in 1875 => born in eighteen seventy five
    walked 1875 miles => walked one thousand eight hundred and seventy five miles
    1200 new jobs => one thousand two hundred new jobs
    In 1990 sales fell => In nineteen ninety sales fell
    the 2020 elections => the twenty twenty elections
    The total is 1999. => The total is one thousand nine hundred and ninety nine.
    1905, 2000 and 2005 => nineteen oh five, two thousand and two thousand five
    1500-2000 ships => one thousand five hundred to two thousand ships
    the 1970s, the '80s and the 1800s => the nineteen seventies, the eighties and the eighteen hundreds
    in his 40s => in his forties
    the upper 70s => the upper seventies
    In May 30 people left => In May thirty people left
    Wait 30s => Wait thirty seconds
    In 1875 workers came => In eighteen seventy five workers came
    the 2025/26 season => the twenty twenty five to twenty six season
    ＄１，２００ for ３．５ kg => one thousand two hundred dollars for three point five kilograms
    44 BC => forty four BC
    1234567 people => one million two hundred and thirty four thousand five hundred and sixty seven people
""")
CODES = table("""
    The passcode is 7731. => The passcode is seven seven three one.
    839201 is your login code => eight three nine two zero one is your login code
    Your PIN, as asked, is 7305 => Your PIN, as asked, is seven three zero five
    Dial *67, text STOP to 72345 => Dial star six seven, text STOP to seven two three four five
    Enter 604 219 => Enter six zero four, two one nine
    The PIN has been changed to 4096 => The PIN has been changed to four zero nine six
    The last 4 digits are 8821 => The last four digits are eight eight two one
    Visa ****3391 => Visa ending in three three nine one
    PIN 0042 => PIN zero zero four two
    zip code 90210 => zip code nine zero two one zero
    Order 500 boxes => Order five hundred boxes
    Call 200 customers => Call two hundred customers
    Invoice #7712 => Invoice number seven seven one two
    the code 12-34 => the code one two, three four
    (415) 555-2671 ext. 204 => four one five, five five five, two six seven one extension two zero four
    +44 20 7946 0958 => plus four four, two zero, seven nine four six, zero nine five eight
    555-0199 or 500-1000 => five five five, zero one nine nine or five hundred to one thousand
    10.0.0.12 => one zero dot zero dot zero dot one two
    v2.10.3 => v two point ten point three
    MP3, A380, 512K and COVID-19 => MP three, A three eight zero, five hundred and twelve K and COVID-nineteen
    1-413-te-b-1-5 => one-four hundred and thirteen-te-b-one-five
    jo.b7@x.org, www.a.io/c. => jo dot b seven at x dot org, WWW dot a dot io slash c.
""")
DATES_AND_TIMES = table("""
    Jan 5th, 2021 => January fifth, twenty twenty one
    on the 5 Jan. trip => on the fifth of January trip
    March 3-5 => March third to fifth
    2026-03-05 or 3/15/2025 => March fifth twenty twenty six or March fifteenth twenty twenty five
    15.01.2020 => the fifteenth of January twenty twenty
    the 2002-03 season => the two thousand two to oh three season
    You may 5 times try => You may five times try
    Mon-Fri 9am-5pm => Monday to Friday nine AM to five PM
    4:00 am - 8:12 pm => four AM to eight twelve PM
    at 7:05 p.m. on Monday => at seven oh five PM on Monday
    at 7 p.m. We left. => at seven PM. We left.
    2h 30m => two hours thirty minutes
    It expires 09/27 => It expires oh nine twenty seven
    1:01:30 => one hour one minute and thirty seconds
""")
MEASURES_AND_SIGNS = table("""
    -5°F to 1 °C => minus five degrees Fahrenheit to one degree Celsius
    5-10% => five to ten percent
    between 5-10 => between five and ten
    ≈5 km/s => about five kilometers per second
    a 5 kg bag => a five kilogram bag
    2 lbs. of rice, 3 lbs. Go. => two pounds of rice, three pounds. Go.
    5'11" or 5 ft 11 in => five foot eleven or five feet eleven inches
    "I have 12" he said => "I have twelve" he said
    10' x 12' or 4" x 6" => ten feet by twelve feet or four inches by six inches
    12x15, 180 sq ft => twelve by fifteen, one hundred and eighty square feet
    2 1/2 cups, ¾ and 1/3 => two and a half cups, three quarters and one third
    rated 8/10 => rated eight out of ten
    120/80 => one hundred and twenty over eighty
    10k users ran a 5k => ten thousand users ran a five k
    my iPhone 4s => my iPhone four s
    3x - 1 = 8, 3x faster => three x minus one equals eight, three times faster
    Step 1 - 3 eggs => Step one - three eggs
    10^8 m/s => ten to the power of eight meters per second
    10 in. taller, Rs. 500 => ten inches taller, five hundred rupees
    5 - 3 = 2 => five minus three equals two
    x² + y ≥ 10^-3 => x squared plus y greater than or equal to ten to the power of minus three
    a 16:9 screen, Luke 19:8 => a sixteen to nine screen, Luke nineteen eight
    3 times/day, input/output => three times per day, input slash output
    press 1234# => press one two three four hash
    R&D in F# => R and D in F sharp
""")
NAMES = table("""
    Henry VIII and Louis XIV's => Henry the Eighth and Louis the Fourteenth's
    Queen Elizabeth I ruled => Queen Elizabeth the First ruled
    World War II, Act IV, PART XL => World War two, Act four, PART forty
    Mr. and Mrs. Lee => Mister and Missus Lee
    St. Louis is on Main St. near us => Saint Louis is on Main Street near us
    1428 Elm St. It was odd. => fourteen twenty eight Elm Street. It was odd.
    Reno, NV 89501 => Reno, Nevada eight nine five zero one
    Ask Dr. Ames => Ask Doctor Ames
    pens, etc. The rest, e.g. Al => pens, et cetera. The rest, for example Al
    Fig. 3 on p. 12, No. 4 => figure three on page twelve, number four
    No. 5 minutes is enough. => No. five minutes is enough.
""")
UNCHANGED = [
    "No.",
    "I told Henry I was late.",
    "Malcolm X took vitamin C, and an IV drip.",
    "The sun sat. Mar the wall. Am I in?",
    "Open Settings > General, and/or Node.js.",
    "The U.S. office of Acme Inc. grew.",
    "Say [AA1] or {T AH0 M EY1} or [HH AH0 L OW1] <strong>now</strong>.",
    "I <3 you",
    "5∞ or ٣٤",
    "7" * 65,
]


@pytest.mark.parametrize(
    ("written", "read"), MONEY + YEARS_AND_COUNTS + CODES + DATES_AND_TIMES + MEASURES_AND_SIGNS + NAMES
)
def test_a_span_is_read_in_its_context(written, read):
    assert spoken(written, "en") == read


@pytest.mark.parametrize("written", UNCHANGED)
def test_what_needs_no_reading_or_has_none_is_left_whole(written):
    assert spoken(written, "en") == written
