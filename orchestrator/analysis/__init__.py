"""Do score sets agree, and are they any good?"""
