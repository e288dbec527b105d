"""The words that the tokenizer knows whole, and the fragments that it builds other words from."""

_COMMON = """
the of and to in is you that it he was for on are as with his they at be this have from or one had by word
but not what all were we when your can said there use an each which she do how their if will up other about
out many then them these so some her would make like him into time has look two more write go see number no
way could people my than first water been call who its now find long down day did get come made may part over
new sound take only little work know place year live me back give most very after thing our just name good
sentence man think say great where help through much before line right too mean old any same tell boy follow
came want show also around form three small set put end does another well large must big even such because
turn here why ask went men read need land different home us move try kind hand picture again change off play
spell air away animal house point page letter mother answer found study still learn should world high every
near add food between own below country plant last school father keep tree never start city earth eye light
thought head under story saw left few while along might close something seem next hard open example begin
life always those both paper together got group often run important until children side feet car mile night
walk white sea began grow took river four carry state once book hear stop without second later miss idea
enough eat face watch far really almost let above girl sometimes mountain cut young talk soon list song being
leave family body music color stand sun question fish area mark dog horse bird problem complete room knew
since ever piece told usually friend easy heard order red door sure become top ship across today during short
better best however low hours black products happened whole measure remember early waves reached listen wind
rock space covered fast several hold himself toward five step morning passed true hundred against pattern
table north slowly money map farm pulled draw voice seen cold cried plan notice south sing war ground fall
king town unit figure certain field travel wood fire upon done road half ten fly gave box finally wait
correct quickly person became shown minutes strong stars front feel fact street decided contain course
surface produce building ocean class note nothing rest carefully inside wheels stay green known island week
less machine base ago stood plane system behind ran round boat game force brought understand warm common
bring explain dry though language shape deep thousands yes clear yet government filled heat full hot check
object am rule among power cannot able six size dark ball material special heavy fine pair circle include
built user assistant helpful please thanks hello tool tools function type description parameters properties
string required arguments content request reply message customer account policy price cost refund delivery
support service team report review summary detail details reason data code error test file model server cache
token prompt weather garden kitchen recipe ticket hotel train library lesson student teacher doctor patient
safe simple plain brief polite offer suggest describe compare confirm mention avoid unless whether asks month
quick brown fox jumps lazy information business company provide following available within using based value
result process program project document context search source method issue case level local public general
"""
_MULTI_BYTE = "café naïve Grüße mañana fiancée smörgås привет мир 世界 你好 こんにちは 안녕 γεια"
_FRAGMENTS = """
ing tion sion ment ness able ible ence ance ally ity ive ous ful less ize ate ated ter ers est ent ant ure
ial ical age ary ory ies ine ight ound ough ain ack ect ess ish ist ite ore ard ase ide ile ome ose per ver
con com pro pre dis sub inter trans over under str ach ame and art ass ast ead ear ell end ert ice ick ill
ind int ock old ong ook ort ost out own ple ual ult ust ation ions ents ted red der ber ker ger ner ser ler
"""

COMMON_WORDS = tuple(dict.fromkeys(_COMMON.split()))
MULTI_BYTE_WORDS = tuple(_MULTI_BYTE.split())
FRAGMENTS = tuple(_FRAGMENTS.split())
