# FORWARD: use prep.tokenization.markers
from prep.tokenization.markers import token_text as token_text
